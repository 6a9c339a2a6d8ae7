import base64
import json

import pytest

from support.commands import chat, data_of
from support.documents import pdf
from support.pictures import plain

TEXT = "😀 Paid 1,250.50 to ADA  LOVELACE on 22/04/2017."
RECORD = {"name": "Ada Lovelace", "paid": 1250.5, "day": "2017-04-22", "city": "Leeds"}
SCHEMA = {"type": "object", "properties": {key: {"const": RECORD[key]} for key in RECORD}, "required": [*RECORD]}
OPTIONS = {"structured_outputs": {"json": SCHEMA, "spans": True}}


def expected(message, offset=0):
    def span(text):
        start = offset + TEXT.index(text)
        return {"message": message, "start": start, "end": start + len(text), "text": text}

    return {"/name": span("ADA  LOVELACE"), "/paid": span("1,250.50"), "/day": span("22/04/2017"), "/city": None}


def user(content):
    return {"role": "user", "content": content}


def test_a_chat_has_spans_but_none_in_a_worked_example(gateway):
    example = [user("Bob, of Leeds"), {"role": "assistant", "content": '{"city": "Leeds"}'}]
    body = chat(max_tokens=99, messages=[*example, user(TEXT)]) | OPTIONS
    assert gateway.chat(body)[1]["choices"][0]["spans"] == expected(2)
    *_, last, _ = data_of(gateway.open("/v1/chat/completions", body | {"stream": True}))
    assert last["choices"][0]["spans"] == expected(2)
    assert "spans" not in gateway.chat(body | {"structured_outputs": {"json": SCHEMA}})[1]["choices"][0]


def test_a_text_prompt_counts_without_the_listing(gateway):
    options = {"json": SCHEMA, "spans": True, "show_schema": "always"}
    answer = gateway.call("/v1/completions", {"prompt": TEXT, "max_tokens": 99, "structured_outputs": options})[1]
    assert answer["choices"][0]["spans"] == expected(0)


def test_other_apis_count_in_their_own_messages(gateway):
    def parts(kind):
        return [user("Hello"), user([{"type": kind, "text": "Read:"}, {"type": kind, "text": TEXT}])]

    message = gateway.call("/v1/messages", {"system": "Hi", "messages": parts("text"), "max_tokens": 99} | OPTIONS)[1]
    response = gateway.call("/v1/responses", {"instructions": "Hi", "input": parts("input_text")} | OPTIONS)[1]
    assert message["spans"] == response["spans"] == expected(1, offset=len("Read:\n"))


def test_tool_arguments_and_choices_have_spans(gateway):
    tools = [{"type": "function", "function": {"name": "pay", "parameters": SCHEMA}}]
    forced = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    answer = gateway.chat(chat(TEXT, max_tokens=99, structured_outputs={"spans": True}, **forced))[1]
    assert answer["choices"][0]["spans"] == {f"/0{pointer}": span for pointer, span in expected(0).items()}
    answer = gateway.chat(chat(TEXT, max_tokens=9, structured_outputs={"choice": ["Ada Lovelace"], "spans": True}))[1]
    assert answer["choices"][0]["spans"] == {"": expected(0)["/name"]}
    assert "spans needs a guide" in gateway.chat(chat(structured_outputs={"spans": True}))[1]["error"]["message"]


def in_base64(data):
    return base64.b64encode(data).decode()


def file_part(data):
    return {"type": "file", "file": {"file_data": f"data:application/pdf;base64,{in_base64(data)}"}}


def test_a_pdf_is_its_text_on_every_route(gateway, openai_client, anthropic_client):
    text, question = "Ada paid 5.\n\nBob paid 7.", {"type": "text", "text": "Who?"}
    data = pdf(*text.split("\n\n"))
    plainly = gateway.chat(chat(messages=[user([{"type": "text", "text": text}, question])]))[1]
    messages = [user([file_part(data), question])]
    completion = openai_client.chat.completions.create(**chat(messages=messages))
    assert completion.choices[0].message.content == plainly["choices"][0]["message"]["content"]
    assert text in gateway.call("/v1/chat/completions/render", {"messages": messages})[1]["text"]

    source = {"type": "base64", "media_type": "application/pdf", "data": in_base64(data)}
    blocks = {"model": "llm", "messages": [user([{"type": "document", "source": source}, question])]}
    items = {"model": "llm", "input": [user([{"type": "input_file", **file_part(data)["file"]}, question])]}
    assert {
        completion.usage.prompt_tokens,
        anthropic_client.messages.create(**blocks, max_tokens=1).usage.input_tokens,
        anthropic_client.messages.count_tokens(**blocks).input_tokens,
        openai_client.responses.create(**items, max_output_tokens=1).usage.input_tokens,
        gateway.call("/v1/responses/input_tokens", items)[1]["input_tokens"],
    } == {plainly["usage"]["prompt_tokens"]}


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ([file_part(pdf("a", password="b"))], "messages[0].content[0] cannot be read: it is encrypted"),
        ([file_part(pdf(plain("red")))], "page 1 is an image or a scan"),
        ([file_part(b"text")], "is not a PDF"),
        ([{"type": "file", "file": {"file_id": "file-1"}}], "stored files are not supported"),
        ([{"type": "file", "file": {"file_data": "/etc/passwd!"}}], "local files are never read"),
        ([file_part(b"")] * 33, "33 documents; the limit is 32"),
    ],
    ids=range(6),
)
def test_a_bad_document_is_refused_with_its_place(gateway, parts, cause):
    status, answer = gateway.chat(chat(messages=[user(parts)]))
    assert status == 400 and cause in json.dumps(answer)


def test_a_document_that_cannot_be_read_counts_as_nothing(gateway):
    def count(*blocks):
        return gateway.call(
            "/v1/messages/count_tokens", {"messages": [user([*blocks, {"type": "text", "text": "Hi"}])]}
        )

    assert count({"type": "document", "source": {"type": "file", "file_id": "a"}}) == count() and count()[0] == 200
