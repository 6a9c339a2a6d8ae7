import argparse
import json
import subprocess
import sys

import pytest

import bulkhead
from bulkhead.cli import check
from bulkhead.guides import checking
from guides.driving import MODEL

pytestmark = pytest.mark.slow

SCHEMA = {"type": "object", "properties": {"tags": {"type": "array", "items": {"format": "regex"}}}}
INSTANCES = [{"tags": ["<|im_end|>"]}, {"tags": 1}, {"tags": ["("]}, {"other": 1}]


def run(*arguments):
    parser = argparse.ArgumentParser()
    check.add_arguments(parser)
    return check.run(parser.parse_args(list(map(str, arguments))))


def test_a_hostile_pattern_is_given_up_on(monkeypatch):
    monkeypatch.setattr(checking, "CPU_SECONDS", 0.5)
    with pytest.raises(bulkhead.GuideError, match=r"more than 0\.5 s to check instance 1"):
        bulkhead.check_schema({"pattern": "^(a+)+b|c"}, ["a" * 60 + "c"], model=MODEL)


def test_one_word_an_instance():
    assert bulkhead.check_schema(SCHEMA, INSTANCES, model=MODEL) == ["allowed", "blocked", "caught", "blocked"]
    with pytest.raises(bulkhead.GuideError, match='"type"'):
        bulkhead.check_schema({"type": "text"}, [1], model=MODEL)
    lifted = bulkhead.check_schema(json.dumps(SCHEMA), INSTANCES[3:], model=MODEL, disable_additional_properties=False)
    assert lifted == ["allowed"]


def test_command(tmp_path, capsys):
    schema, good, twice = (tmp_path / name for name in ("schema.json", "good.json", "twice.json"))
    schema.write_text(json.dumps(SCHEMA, indent=1), encoding="utf-8-sig", newline="\r\n")
    good.write_text(json.dumps(INSTANCES[0]))
    twice.write_text(json.dumps(INSTANCES[2]))
    assert run(schema, good) == 0
    expected = f"engine: xgrammar\nchecked only at the end:\n  format at #/properties/tags/items\n{good}: allowed\n"
    assert capsys.readouterr().out == expected
    assert run(schema, twice) == 1
    assert f"{twice}: caught" in capsys.readouterr().out
    schema.write_text('{"type": "text"}')
    assert run(schema) == 1
    assert capsys.readouterr().err.startswith("Guided decoding error: ")
    schema.write_text("{")
    assert run(schema) == run(tmp_path / "absent.json") == 2
    assert "schema.json is not valid JSON" in capsys.readouterr().err


def test_the_caller_imports_no_torch():
    script = "import bulkhead, sys; bulkhead.check_schema; print({'torch', 'xgrammar'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_a_schema_too_large_to_serve_is_refused_here_too():
    with pytest.raises(bulkhead.GuideError, match="the limit is 1048576"):
        bulkhead.check_schema({"description": "a" * (1 << 20)})
