"""`bulkhead extract` with a real model, on the shared Triton."""

import json
import subprocess
from typing import Annotated

import pytest
from pydantic import BaseModel, Field

import bulkhead
from support import SMOL, eventually
from support.commands import BULKHEAD, started
from support.documents import pdf, word_file
from support.pictures import plain

NAME = {"type": "string", "x-quote": True, "minLength": 1}
SCHEMA = {"type": "object", "properties": {"name": NAME, "age": {"type": "integer"}}, "required": ["name", "age"]}
PEOPLE = {"Ada": 36, "Boris": 41, "Chloe": 29, "Dmitri": 58, "Elena": 23, "Farid": 47}


def sentence(name, age):
    return f"{name} is {age} years old."


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture(scope="module")
def gateway(server):
    with started("gateway", f"--worker={server.grpc_address}") as command:
        yield command.wait_until_ready()


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    rows = [
        {"text": sentence(*pair), "answer": {"name": pair[0], "age": pair[1]}} for pair in [("Zoe", 19), ("Yusuf", 64)]
    ]
    (tmp_path / "examples.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return tmp_path


def command(gateway, *flags, output="out.jsonl"):
    inputs = ["in", "--schema=schema.json", "--examples=examples.jsonl"]
    return [*BULKHEAD, "extract", *inputs, f"--output={output}", f"--url={gateway.url}", *flags]


def run(folder, arguments):
    done = subprocess.run(arguments, cwd=folder, capture_output=True, text=True, timeout=120)
    return done.returncode, done.stdout + done.stderr


def test_each_file_has_its_record_or_fails_alone(gateway, folder):
    files = {
        "a.txt": sentence("Ada", 36).encode(),
        "b.pdf": pdf("", sentence("Boris", 41)),
        "c.docx": word_file(sentence("Chloe", 29)),
        "locked.pdf": pdf("a", password="b"),
        "scan.pdf": pdf(plain("red")),
    }
    for name, data in files.items():
        (folder / "in" / name).write_bytes(data)
    (folder / "in" / "a.txt").chmod(0o600)
    status, said = run(folder, command(gateway))
    assert status == 3 and "3 of 5 documents" in said and "in/locked.pdf: it is encrypted" in said
    results = lines_of(folder / "out.jsonl")
    assert [each["record"] and tuple(each["record"].values()) for each in results] == [
        *[*PEOPLE.items()][:3],
        None,
        None,
    ]
    age = results[1]["fields"]["/age"]
    assert results[1]["text"][age["span"]["start"] : age["span"]["end"]] == "41"
    assert age["page"] == 2 and 0.5 < age["confidence"] <= 1 and "vision model" in results[4]["error"]
    assert {(folder / name).stat().st_mode & 0o777 for name in ("out.jsonl", "out.journal")} == {0o600}

    (folder / "labels.csv").write_text("file;Age\na.txt;37\nb.pdf;41")
    assert "of the model: 0" in run(folder, command(gateway, output="out.xlsx"))[1]
    assert "1 of 2" in run(folder, [*BULKHEAD, "evaluate", "out.xlsx", "--labels=labels.csv"])[1]
    run(folder, command(gateway, "--corrections=labels.csv", output="out.csv"))
    assert '"in/a.txt","Ada",37,' in (folder / "out.csv").read_text()
    (folder / "out.csv").write_text("edited by hand")
    assert "has been edited" in run(folder, command(gateway, output="out.csv"))[1]


def test_it_resumes_after_a_kill_and_does_again_only_what_changed(gateway, folder):
    def save(people):
        (folder / "in" / "people.csv").write_text("\n".join(["Note", *(sentence(*pair) for pair in people.items())]))

    save(PEOPLE)
    arguments, journal = command(gateway, "--column=note", "--concurrency=1"), folder / "out.journal"
    with subprocess.Popen(arguments, cwd=folder) as first:
        eventually(lambda: journal.exists() and "extract_document" in journal.read_text(), 60)
        first.kill()
    answered = journal.read_text().count("extract_answer")
    assert f"of the model: {len(PEOPLE) - answered}" in run(folder, arguments)[1]
    assert {each["record"]["name"]: each["record"]["age"] for each in lines_of(folder / "out.jsonl")} == PEOPLE

    save({"Greta": 70} | PEOPLE)
    assert "7 of 7 documents have a record. New answers of the model: 1" in run(folder, arguments)[1]
    assert "of the model: 7" in run(folder, [*arguments, "--instructions=Be exact."])[1]
    assert journal.read_text().count('{"id":"extract_document') == 7


class Person(BaseModel):
    name: Annotated[str, Field(min_length=1, json_schema_extra={"x-quote": True})]
    age: int


class People(BaseModel):
    people: list[Person]


def test_a_long_document_in_python(gateway, folder):
    def example(**people):
        text = "\n\n".join(sentence(*pair) for pair in people.items())
        return json.dumps(
            {"text": text, "answer": {"people": [{"name": name, "age": people[name]} for name in people]}}
        )

    (folder / "examples.jsonl").write_text(f"{example(Zoe=19, Yusuf=64, Xena=33, Will=8)}\n{example(Vera=52, Udo=71)}")
    people = PEOPLE | {"Greta": 70, "Hugo": 15, "Ines": 62, "Jonas": 34, "Karin": 81, "Luis": 27}
    (folder / "long.md").write_text("\n\n".join(sentence(*pair) for pair in people.items()))
    options = {"url": gateway.url, "examples": folder / "examples.jsonl", "part_tokens": 64}
    (result,) = bulkhead.extract(folder / "long.md", People, folder / "out.csv", rows="people", **options)
    assert [(each.name, each.age) for each in People(**result["record"]).people] == [*people.items()]
    assert (folder / "out.journal").read_text().count("extract_answer") > 1
    assert len((folder / "out.csv").read_text().splitlines()) == 1 + len(people)


@pytest.mark.slow
def test_with_a_model_it_runs_its_own_server(folder):
    (folder / "in" / "a.txt").write_text(sentence("Ada", 36))
    (result,) = bulkhead.extract(
        folder / "in", SCHEMA, folder / "out.jsonl", model=SMOL, examples=folder / "examples.jsonl"
    )
    assert result["record"] == {"name": "Ada", "age": 36}
