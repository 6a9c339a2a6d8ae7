"""TLS to clients and to workers, and the files that are reloaded."""

import asyncio
import http.client
import json
import ssl

import aiohttp
import pytest
import tritonclient.grpc as grpc
import trustme
from tritonclient.utils import InferenceServerException

from bulkhead.batch.client import Client
from bulkhead.errors import ConfigError
from support import eventually
from support.commands import chat, started
from support.server import running

OURS, OTHERS = trustme.CA(), trustme.CA()


def issue(folder, name, authority=OURS, host="localhost"):
    """The values of the flags for its certificate and its key."""
    certificate = authority.issue_cert(host)
    certificate.private_key_pem.write_to_path(key := folder / f"{name}.key")
    certificate.cert_chain_pems[0].write_to_path(chain := folder / f"{name}.crt")
    return chain, key


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    OURS.cert_pem.write_to_path((folder := tmp_path_factory.mktemp("tls")) / "ca.crt")
    issue(folder, "client")
    return folder


def flags_of(folder, prefix, name):
    files = {"certfile": f"{name}.crt", "keyfile": f"{name}.key", "ca-certs": "ca.crt"}
    return [f"--{prefix}-{flag}={folder / file}" for flag, file in files.items()]


@pytest.fixture(scope="module")
def serve(folder):
    issue(folder, "server")
    with started("serve", *flags_of(folder, "ssl", "server"), "--", "--id", "harbour") as command:
        yield command.wait_until_ready()


def client_context(authority=OURS, signer=OURS):
    context = ssl.create_default_context()
    authority.configure_trust(context)
    if signer:
        signer.issue_cert("client").configure_cert(context)
    return context


def call(port, path, body=None, headers=None, context=None):
    connection = http.client.HTTPSConnection("localhost", port, context=context or client_context(), timeout=60)
    connection.request("POST" if body else "GET", path, body and json.dumps(body), headers or {})
    with connection.getresponse() as response:
        return response.status, response.read().decode()


def grpc_name(serve, folder, roots="ca.crt", **own):
    with grpc.InferenceServerClient(
        f"localhost:{serve.ports[2]}", ssl=True, root_certificates=folder / roots, **own
    ) as client:
        return client.get_server_metadata().name


@pytest.mark.slow
def test_every_port_speaks_tls_and_triton_gets_its_flags(serve, folder):
    assert f"https://127.0.0.1:{serve.port}/v1" in serve.log
    assert call(serve.port, "/v1/chat/completions", chat())[0] == 200
    assert json.loads(call(serve.ports[1], "/v2")[1])["name"] == "harbour"
    assert "vllm:num_requests_waiting" in call(serve.ports[3], "/metrics")[1]
    assert (
        grpc_name(serve, folder, private_key=folder / "client.key", certificate_chain=folder / "client.crt")
        == "harbour"
    )
    assert call(serve.port, "/v1/models", headers={"X-Long": "a" * 70_000})[0] == 431


@pytest.mark.slow
def test_a_client_needs_a_certificate_of_the_named_authority(serve, folder):
    for port in (serve.port, serve.ports[1], serve.ports[3]):
        for signer in (None, OTHERS):
            with pytest.raises(OSError):
                call(port, "/health", context=client_context(signer=signer))
    with pytest.raises(InferenceServerException, match="UNAVAILABLE"):
        grpc_name(serve, folder)
    with pytest.raises((OSError, http.client.HTTPException)):
        serve.call("/health")


@pytest.mark.slow
def test_a_gateway_checks_its_workers_name_and_reloads_keys_and_certificates(serve, folder):
    issue(folder, "gateway", OTHERS)
    (keys := folder / "keys.json").write_text('{"red": "one", "blue": "two"}')
    workers = [f"--worker=localhost:{serve.ports[2]}", *flags_of(folder, "worker-ssl", "gateway")]
    with started("gateway", *workers, f"--api-keys={keys}") as gateway:

        def statuses():
            return [gateway.call("/v1/chat/completions", chat(), {"x-api-key": key})[0] for key in ("one", "two", "3")]

        assert gateway.wait_until_ready().call("/health")[0] == 503
        issue(folder, "gateway")
        eventually(lambda: statuses() == [200, 200, 401])
        for broken in ("", "{}", '{"red": "one", "blue": ""}'):
            count = gateway.log.count("Keeping what")
            keys.write_text(broken)
            eventually(lambda count=count: gateway.log.count("Keeping what") > count)
            assert statuses() == [200, 200, 401]
        keys.write_text('{"red": "one", "green": "3"}')
        eventually(lambda: statuses() == [200, 401, 200])
    with started("gateway", f"--worker=127.0.0.1:{serve.ports[2]}", *workers[1:]) as gateway:
        assert "trusted certificate for 127.0.0.1" in gateway.wait_until_ready().log
    with started("gateway", workers[0]) as gateway:
        assert "give --worker-ssl" in gateway.wait_until_ready().log


@pytest.mark.slow
@pytest.mark.parametrize(("scheme", "advice"), [("https", "SSL_CERT_FILE"), ("http", "or with https")])
def test_a_batch_says_why_tls_failed(serve, scheme, advice):
    async def connect():
        async with aiohttp.ClientSession() as session:
            await Client(session, f"{scheme}://localhost:{serve.port}").models()

    with pytest.raises(ConfigError, match=advice):
        asyncio.run(connect())


@pytest.mark.slow
def test_a_new_certificate_is_served_and_half_of_one_is_not(serve, folder):
    OTHERS.issue_cert("localhost").private_key_pem.write_to_path(folder / "server.key")
    eventually(lambda: "its own private key" in serve.log)
    assert call(serve.port, "/health")[0] == 200
    OTHERS.cert_pem.write_to_path(folder / "others.crt")
    reloads = serve.log.count("Reloaded")
    issue(folder, "server", OTHERS)
    eventually(lambda: serve.log.count("Reloaded") > reloads)
    assert call(serve.port, "/health", context=client_context(OTHERS))[0] == 200
    assert grpc_name(
        serve, folder, "others.crt", private_key=folder / "client.key", certificate_chain=folder / "client.crt"
    )


@pytest.mark.slow
def test_a_gateway_reaches_a_plain_triton_by_the_charts_mutual_tls(folder):
    chain, key = issue(folder, "worker")
    flags = ["--grpc-use-ssl-mutual=true", f"--grpc-server-cert={chain}", f"--grpc-server-key={key}"]
    with running(flags=[*flags, f"--grpc-root-cert={folder / 'ca.crt'}"]) as server:
        worker = f"--worker=localhost:{server.endpoints.grpc}"
        with started("gateway", worker, *flags_of(folder, "worker-ssl", "client")) as gateway:
            assert gateway.wait_until_ready().chat(chat())[0] == 200


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--ssl-keyfile=client.key"], "--ssl-keyfile needs --ssl-certfile"),
        (["--ssl-certfile=client.crt"], "client.crt must hold a certificate and its own private key"),
        (["--ssl-certfile=lost.crt"], "cannot read lost.crt"),
        (["--ssl-certfile=client.crt", "--ssl-ca-certs=client.key"], "client.key holds no certificate"),
        (["--", "--grpc-address=0.0.0.0"], "--grpc-address cannot be passed on to Triton; use --triton-host"),
        (["--", "--no-such-flag"], "Triton refuses its flags: unrecognized option '--no-such-flag'"),
    ],
)
def test_a_wrong_flag_is_named_in_one_line(folder, flags, cause):
    with started("serve", *flags, folder=folder) as command:
        assert command.process.wait(60) == 1
        assert cause in command.log.splitlines()[-1] and len(command.log.splitlines()) <= 2
