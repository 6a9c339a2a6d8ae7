import ctypes
import socket
import subprocess
import sys
import sysconfig
from argparse import ArgumentParser, Namespace

import pytest

from bulkhead.cli.listening import add_gateway_arguments, gateway_options
from bulkhead.config.settings import Settings
from bulkhead.errors import ConfigError
from bulkhead.launch import preflight
from bulkhead.launch.installation import Installation
from bulkhead.launch.repository import find_engines
from support import SMOL
from support.commands import BULKHEAD
from support.server import free_ports


def refusal(*flags, command="serve"):
    names = ("port", "http-port", "grpc-port", "metrics-port")[: 4 if command == "serve" else 1]
    ports = [f"--{name}={port}" for name, port in zip(names, free_ports(4), strict=False)]
    result = subprocess.run([*BULKHEAD, command, *ports, *flags], capture_output=True, text=True, timeout=120)
    (line,) = (result.stdout + result.stderr).splitlines()
    assert result.returncode == 1
    return line


def add_model(repository, name, version=1, text="{}"):
    (folder := repository / name / str(version)).mkdir(parents=True)
    (folder / "model.json").write_text(text)
    return folder / "model.json"


def test_an_unknown_model_gets_one_line():
    assert "'./no/such/model' is not a folder" in refusal("--model=./no/such/model")


def test_a_busy_port_gets_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert refusal(f"--grpc-port={port}") == f"bulkhead: port {port} is in use; choose another with --grpc-port"


def test_a_mistyped_key_gets_one_line(tmp_path):
    file = add_model(tmp_path, "llm", text='{"model": "x", "max_model_length": 9}')
    expected = f"bulkhead: {file}: unknown key 'max_model_length'; did you mean 'max_model_len'?"
    assert refusal(f"--model-repository={tmp_path}") == expected


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "--model"),
        ([f"--model={SMOL}", "--set=dtype"], "KEY=VALUE"),
        ([f"--model={SMOL}", "--api-key="], "the API key is empty"),
        ([f"--model={SMOL}", '--api-keys={"a": "b"}'], "takes the name of a file"),
        ([f"--model={SMOL}", "--allow-origin=example.com"], "such as https://"),
    ],
)
def test_a_bad_flag_gets_one_line(flags, cause):
    assert cause in refusal("--worker=127.0.0.1:1", *flags, command="gateway")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"a": "s3cret", "b": "s3cret"}', "'a' and 'b' are the same"),
        ('{"a": "s3cret", "a": "other"}', "the same name"),
        ('{"a": "s3cret", "b": ""}', "'b' is empty"),
        ('{"a b": "s3cret"}', "name of API key number 1"),
        ('["s3cret"]', "must be a JSON object"),
        ("a=s3cret", "not valid JSON"),
        ("{}", "one or more"),
        ("", "not valid JSON"),
    ],
)
def test_bad_keys_are_refused_without_being_quoted(text, cause, monkeypatch):
    monkeypatch.setenv("BULKHEAD_API_KEYS", text)
    add_gateway_arguments(parser := ArgumentParser())
    flags = parser.parse_args([], Namespace(model=None))
    with pytest.raises(ConfigError, match=cause) as raised:
        gateway_options(flags)
    assert "s3cret" not in str(raised.value)


def test_a_missing_libpython_is_named(monkeypatch, tmp_path):
    def missing(name):
        raise OSError(name)

    monkeypatch.setattr(sysconfig, "get_config_var", lambda name: None)
    monkeypatch.setattr(sys, "base_prefix", str(tmp_path))
    monkeypatch.setattr(ctypes, "CDLL", missing)
    with pytest.raises(ConfigError, match=r"^Triton needs libpython3\.\d+\.so\.1\.0, which this Python lacks"):
        Installation()


def test_a_cached_model_is_fetched_in_silence(capfd):
    preflight.fetch_models(Settings(model=SMOL))
    capfd.readouterr()
    preflight.fetch_models(Settings(model=SMOL))
    assert capfd.readouterr() == ("", "")


def test_an_adapter_for_an_embedding_model_is_refused_before_anything_loads():
    with pytest.raises(ConfigError, match="takes no lora_modules"):
        preflight.fetch_models(Settings(model=SMOL, task="embed", lora_modules={"a": "/a"}))


def test_the_engine_is_found_under_any_name(tmp_path):
    with pytest.raises(ConfigError, match="has no MODEL/1/model"):
        find_engines(tmp_path, None)
    add_model(tmp_path, "vllm_model", 9)
    newest = add_model(tmp_path, "vllm_model", 10)
    assert find_engines(tmp_path, None) == {"vllm_model": newest}
    other = add_model(tmp_path, "other")
    with pytest.raises(ConfigError, match="--worker-model"):
        find_engines(tmp_path, None)
    assert find_engines(tmp_path, "other") == {"other": other}
