import anthropic
import openai
import pytest

from support.commands import started


@pytest.fixture(scope="session")
def gateway(server, tmp_path_factory):
    """`bulkhead gateway` in front of the one shared worker."""
    flags = [f"--worker={server.grpc_address}", "--trust-request-chat-template", "--served-model-name=small"]
    keys = tmp_path_factory.mktemp("keys") / "keys.json"
    keys.write_text('{\r\n"red": "red-key", "blue": " blue-key"}', encoding="utf-8-sig")
    with started("gateway", *flags, f"--api-keys={keys}", "--max-body-mb=4", key="open-sesame") as command:
        yield command.wait_until_ready()


@pytest.fixture
def openai_client(gateway):
    with openai.OpenAI(base_url=f"{gateway.url}/v1", api_key=gateway.key, max_retries=0) as client:
        yield client


@pytest.fixture
def anthropic_client(gateway):
    with anthropic.Anthropic(base_url=gateway.url, api_key=gateway.key, max_retries=0) as client:
        yield client
