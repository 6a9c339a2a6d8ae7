"""Which models a command serves, and with which settings."""

import json

import pytest

from bulkhead.cli import build_parser, options
from bulkhead.errors import ConfigError
from bulkhead.launch.engines import engine_specs


def specs(flags):
    args = build_parser().parse_args(["serve", *flags.split()])
    return engine_specs(args.model_repository, args.worker_model, options.overrides(args))


def init(flags):
    args = build_parser().parse_args(["init", *flags.split()])
    return args.run(args)


def test_a_flag_that_describes_one_model_follows_its_model_and_others_hold_for_all():
    first, second = specs("--revision r --model o/a --model o/b --lora-modules x=/x --lora-modules y=/y --dtype fp32")
    assert (first.settings.revision, second.settings.revision) == ("r", None)
    assert (first.settings.lora_modules, second.settings.lora_modules) == ({}, {"x": "/x", "y": "/y"})
    assert first.settings.dtype == second.settings.dtype == "float32"
    assert (first.name, first.aliases, second.name, second.aliases) == ("llm", ["o/a", "llm"], "b", ["o/b", "b"])


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--model o/a --model p/a", "would be 'a' in Triton"),
        ("--model o/a --model o/render", "a built-in model"),
        ("--model o/a --lora-modules x=/x --model o/b --served-model-name x", "'x' names two"),
        ("--lora-modules /x", "NAME=PATH"),
        ("--lora-modules x=/x x=/y", "two adapters"),
        ("--lora-modules llm=/x", "cannot name an adapter"),
        ("--lora-modules x=/x --tensor-parallel-size 2", "tensor_parallel_size"),
        ("--model o/a --model o/b --worker-model b", "cannot be combined"),
    ],
)
def test_refusals(flags, cause):
    with pytest.raises(ConfigError, match=cause):
        specs(flags)


def test_a_repository_gives_each_model_its_own_settings_and_adapters(tmp_path):
    assert init(f"{tmp_path} --model o/a --model o/b") == 0
    version = tmp_path / "b" / "1"
    (version / "model.json").write_text(json.dumps({"model": "o/b", "max_model_len": 99, "enable_lora": "true"}))
    (version / "multi_lora.json").write_text('{\r\n"x": "adapters/x"}', encoding="utf-8-sig")
    first, second = specs(f"--model-repository {tmp_path} --served-model-name main --dtype fp32")
    assert (first.aliases[0], first.settings.max_model_len, first.settings.lora_modules) == ("main", None, {})
    assert (second.aliases, second.settings.max_model_len, second.settings.dtype) == (["o/b", "b"], 99, "float32")
    assert second.settings.lora_modules == {"x": str(version / "adapters" / "x")}
    assert [each.name for each in specs(f"--model-repository {tmp_path} --worker-model b")] == ["b"]
