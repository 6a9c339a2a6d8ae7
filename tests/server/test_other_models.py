"""Through the real Triton: a hybrid mixture of experts, with its checkpoint's sampling defaults."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import transformers

from support import SMOL
from support.models import generate, tiny_model
from support.modes import answer_to
from support.parity import mixed_prompts
from support.server import running

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def reference():
    return tiny_model("qwen3_next")


@pytest.fixture(scope="module")
def hybrid(reference, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    reference.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": False, "max_new_tokens": 9}))
    with running(model=str(folder), dtype="float32", generation_config="auto") as server:
        yield server


def test_concurrent_answers_are_transformers_with_the_checkpoints_defaults(hybrid, reference):
    with ThreadPoolExecutor() as pool:
        answers = list(pool.map(lambda prompt: answer_to(hybrid, prompt), mixed_prompts()))
    assert answers == [generate(reference, prompt, 9) for prompt in mixed_prompts()]


def test_a_request_outranks_the_checkpoints_defaults(hybrid):
    prompt = mixed_prompts()[0]
    sampled = answer_to(hybrid, prompt, temperature=5, seed=1, max_tokens=12)
    assert len(sampled) == 12 and sampled[:9] != answer_to(hybrid, prompt)


def test_a_guided_answer_is_the_same_from_the_prefix_cache(hybrid):
    schema = {"properties": {"colour": {"enum": ["red", "green"]}, "count": {"type": "integer", "maximum": 99}}}
    schema |= {"type": "object", "required": ["colour", "count"]}
    body = {"messages": [{"role": "user", "content": "Choose. " * 30}], "max_tokens": 60}
    body["response_format"] = {"type": "json_schema", "json_schema": {"name": "choice", "schema": schema}}
    (_, first), (_, second) = hybrid.chat(body), hybrid.chat(body)
    assert json.loads(first["choices"][0]["message"]["content"]).keys() == {"colour", "count"}
    assert first["choices"] == second["choices"] and second["usage"]["prompt_tokens_details"]["cached_tokens"]
