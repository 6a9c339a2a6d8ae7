import contextlib
import json

import pytest

from bulkhead.batch import requests
from bulkhead.batch.requests import read_requests, row_ids
from bulkhead.batch.results import Results
from bulkhead.errors import ConfigError

ANSWER = {"status_code": 200, "body": {"choices": [{"finish_reason": "stop"}]}}
ERROR = {"code": "internal_error", "message": "no"}


def line(custom_id, **fields):
    return json.dumps({"custom_id": custom_id, "body": {"prompt": "é"}} | fields, ensure_ascii=False)


@pytest.fixture
def source(tmp_path):
    (path := tmp_path / "in.jsonl").write_text("\n".join(map(line, "abc")))
    return path


def opened(source, retry_errors=False, name="out.jsonl"):
    return contextlib.closing(Results(source.with_name(name), row_ids(source), retry_errors))


def written(source):
    return [json.loads(row)["custom_id"] for row in source.with_name("out.jsonl").read_text().splitlines()]


def test_a_bom_crlf_and_blank_lines_change_nothing(source):
    lines = [line("a"), "{broken", line(7), line("a")]
    source.write_text("\n".join(lines) + "\n")
    clean = list(read_requests(source))
    source.write_bytes(("\r\n \r\n".join(["", *lines])).encode("utf-8-sig"))
    assert list(read_requests(source)) == clean


@pytest.mark.parametrize(
    ("bad", "custom_id", "cause"),
    [
        ("{broken", None, "not valid JSON"),
        ("[1]", None, "must be a JSON object"),
        (line(None), None, "custom_id must be"),
        (line("a"), None, "an earlier request has the custom_id 'a'"),
        (line("x", method="GET"), "x", "method must be POST"),
        (line("x", url="/v1/moderations"), "x", "url must be one of"),
        (line("x", url="http://example.com/v1/responses"), "x", "url must be one of"),
        (line("x", body=None), "x", "body must be"),
        (line("x", body={"stream": True}), "x", "stream must be false"),
    ],
)
def test_a_bad_line_fails_alone(source, bad, custom_id, cause):
    source.write_text("\n".join([line("a"), bad, line("b")]))
    first, second, third = read_requests(source)
    assert (first.fault, third.fault, second.custom_id) == ("", "", custom_id)
    assert second.fault.startswith("Request 2 ") and cause in second.fault


def test_a_line_past_the_limit_is_skipped_to_its_end(source, monkeypatch):
    monkeypatch.setattr(requests, "MAX_JSON_LENGTH", 100)
    source.write_text("\n".join([line("a" * 1000), line("b")]))
    assert [(bool(each.fault), each.custom_id) for each in read_requests(source)] == [(True, None), (False, "b")]


def test_a_file_that_is_no_batch_is_refused(source):
    source.write_text(line("a"), encoding="utf-16")
    with pytest.raises(ConfigError, match="must be UTF-8"):
        row_ids(source)


def test_a_second_run_keeps_whole_rows_and_redoes_the_rest(source):
    first, second, third = read_requests(source)
    with opened(source) as results:
        results.write(first, None, ERROR)
        results.write(second, ANSWER, None)
        results.write(third, ANSWER, None)
        with pytest.raises(ConfigError, match="another batch is writing"):
            opened(source)
    output = source.with_name("out.jsonl")
    output.write_bytes(output.read_bytes()[:-20])
    with opened(source) as results:
        assert (results.missing, written(source)) == (1, ["a", "b"])
    with opened(source, retry_errors=True) as results:
        results.write(first, ANSWER, None)
        assert (results.missing, written(source)) == (1, ["b", "a"])


def test_a_second_run_needs_no_room_on_the_disk(source):
    first, second, third = read_requests(source)
    with opened(source) as results:
        for request, error in ((first, ERROR), (second, None), (third, ERROR)):
            results.write(request, ANSWER, error)
    with (output := source.with_name("out.jsonl")).open("ab") as file:
        file.write(b'{"id":"batch_req_0')
    before = output.stat().st_ino
    with opened(source, retry_errors=True) as results:
        assert (results.missing, written(source), output.stat().st_ino) == (2, ["b"], before)


def test_answers_of_two_fingerprints_never_share_a_file(source):
    first, second, _ = read_requests(source)
    with opened(source) as results:
        results.write(first, ANSWER, None, "fp_1")
    with opened(source) as results:
        results.check_server({"llm": ["fp_1"]})
        with pytest.raises(ConfigError, match="fp_1 and fp_2"):
            results.check_server({"llm": ["fp_2"]})
        with pytest.raises(ConfigError, match="fp_1 and fp_2"):
            results.write(second, ANSWER, None, "fp_2")
    assert written(source) == ["a"]


def test_an_output_of_format_1_resumes_with_the_model_that_it_names(source):
    answer = ANSWER | {"body": ANSWER["body"] | {"model": "small"}}
    row = {"id": next(read_requests(source)).row_id, "custom_id": "a", "response": answer, "error": None}
    source.with_name("out.jsonl").write_text(json.dumps(row, separators=(",", ":")) + "\n")
    with opened(source) as results:
        results.check_server({"small": ["fp_1"], "llm": ["fp_1"]})
        assert results.missing == 2
        with pytest.raises(ConfigError, match="has answers of 'small'"):
            results.check_server({"large": ["fp_1"], "llm": ["fp_1"]})


def test_an_output_of_other_requests_is_left_alone(source):
    with opened(source) as results:
        results.write(next(read_requests(source)), ANSWER, None)
    source.write_text(line("a", body={"prompt": "another"}))
    with pytest.raises(ConfigError, match="an answer for 'a', but that request has since been changed"):
        opened(source)
    with pytest.raises(ConfigError, match="is not the output of a batch"):
        opened(source, name=source.name)
    assert written(source) == ["a"] and "another" in source.read_text()


def test_a_batch_may_use_several_models_as_long_as_none_changes(source):
    first, second, third = read_requests(source)
    with opened(source) as results:
        results.check_server({"llm": ["fp_a"], "alias": ["fp_a"], "mini": ["fp_b"]})
        results.write(first, ANSWER, None, "fp_a")
        results.write(second, ANSWER, None, "fp_b")
        with pytest.raises(ConfigError, match="fp_c"):
            results.write(third, ANSWER, None, "fp_c")
    with opened(source) as results:
        results.check_server({"mini": ["fp_b"], "llm": ["fp_a"], "new": ["fp_d"]})
    for changed in ({"llm": ["fp_a"], "mini": ["fp_c"]}, {"llm": ["fp_a", "fp_b"]}):
        with opened(source) as results, pytest.raises(ConfigError, match="two models"):
            results.check_server(changed)
