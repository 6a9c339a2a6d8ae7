"""The tables, labels and schemas that people save, and the tables that we write."""

import csv
import datetime
import json
import subprocess
import sys

import openpyxl
import pytest

from bulkhead.errors import ConfigError
from bulkhead.extraction.corrections import Corrections
from bulkhead.extraction.examples import Example, Examples
from bulkhead.extraction.inputs import documents_in, find_files
from bulkhead.extraction.labels import LabelFile
from bulkhead.extraction.schemas import Schema, load_schema
from bulkhead.extraction.writers import Table, write_output

STRING = {"type": "string"}
FIELDS = {"shop": {"properties": {"name": STRING}}, "day": STRING | {"format": "date"}, "total": {"type": "number"}}
SHAPE = Schema({"properties": FIELDS}).shape


def saved(folder, name, text, encoding="utf-8"):
    (folder / name).write_bytes(text.encode(encoding))
    return folder / name


def texts_of(path):
    return [document.fault or document.text for document in documents_in([path], "note", None)]


@pytest.mark.parametrize(
    "text",
    [
        'id,note\n1,"Tea, hot"\n2,"Zwei\nZeilen ü"\n',
        '\ufeffid,note\r\n1,"Tea, hot"\r\n\r\n2,"Zwei\r\nZeilen ü"\r\n,\r\n',
        'sep=;\nID;" NOTE "\n1;Tea, hot\n2;"Zwei\nZeilen ü"',
        'Notes, of March\t\n\nid\tNote\n1\tTea, hot\n2\t"Zwei\nZeilen ü"',
        'note\nTea, hot\n"Zwei\nZeilen ü"',
    ],
)
def test_a_table_as_people_save_it(tmp_path, text):
    assert texts_of(saved(tmp_path, "a.csv", text)) == ["Tea, hot", "Zwei\nZeilen ü"]


@pytest.mark.parametrize(
    ("name", "text", "outcomes"),
    [
        ("a.csv", "id,text\n1,a", ["no column 'note'; it begins with ['id', 'text']"]),
        ("a.csv", "id,note\n1,a,b\n2,\n3,fine", ["more cells than the header", "is empty", "fine"]),
        ("a.csv", 'id,note\n1,"a\n2,b', ["not valid CSV"]),
        ("a.csv", "note\nGrüße", ["not UTF-8"]),
        ("a.jsonl", '{"Note": "fine"}\n{\n{"text": "a"}', ["fine", "not valid JSON", "it has no 'note'"]),
        ("a.xlsx", "text", ["not an .xlsx file"]),
        ("a.doc", "text", ["its type is not read"]),
    ],
)
def test_a_bad_row_or_table_names_its_cause(tmp_path, name, text, outcomes):
    found = texts_of(saved(tmp_path, name, text, "latin-1"))
    assert [outcome in each for outcome, each in zip(outcomes, found, strict=True)] == [True] * len(found), found


def test_a_folder_gives_its_files_once_and_in_order(tmp_path):
    for name in ("10.txt", "9.txt", ".hidden", "~$open.docx", "out.csv", "out.journal"):
        (tmp_path / name).touch()
    (tmp_path / "loop").symlink_to(tmp_path)
    assert [path.name for path in find_files([tmp_path, tmp_path / "9.txt"], [tmp_path / "out.csv"])] == [
        "9.txt",
        "10.txt",
    ]


RECORD = {"shop": {"name": "=Acme"}, "day": "2017-04-22", "total": 1250.5}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", json.dumps({"source": "a.txt", "answer": RECORD})),
        ("a.jsonl", "\ufeff" + json.dumps({"source": "a.txt", **RECORD, "total": "1250.50"}) + "\r\n\r\n"),
        ("a.csv", 'source,total,shop.name,day\na.txt,"$1,250.50",\'=Acme,22 April 2017'),
        ("a.csv", "Labels;;;\nFile;Shop.Name;DAY;Total\na.txt;=Acme;22.04.2017;1.250,50"),
    ],
)
def test_labels_as_people_write_them(tmp_path, name, text):
    (label,) = LabelFile(saved(tmp_path, name, text), SHAPE, None).labels
    assert (label.source, json.dumps(label.record)) == ("a.txt", json.dumps(RECORD))


def test_labels_in_a_workbook(tmp_path):
    workbook = openpyxl.Workbook()
    for row in (["Checked"], ["Source", "shop.name", "day", "total"], ["a", 7, datetime.date(2017, 4, 22), 2]):
        workbook.active.append(row)
    workbook.save(path := tmp_path / "a.xlsx")
    assert LabelFile(path, SHAPE, None).labels[0].record == {"shop": {"name": "7"}, "day": "2017-04-22", "total": 2}


def test_an_ambiguous_label_needs_evidence_or_a_locale(tmp_path):
    path = saved(tmp_path, "a.csv", "source,day\na,03/04/2024")
    with pytest.raises(ConfigError, match=r"row 2: '03/04/2024' may be .* --locale"):
        LabelFile(path, SHAPE, None)
    assert LabelFile(path, SHAPE, "en-US").labels[0].record == {"day": "2024-03-04"}
    path = saved(tmp_path, "a.csv", "source,day\na,03/04/2024\nb,25/04/2024")
    assert LabelFile(path, SHAPE, None).labels[0].record == {"day": "2024-04-03"}


@pytest.mark.parametrize(("text", "cause"), [("day\na,46085", "is not a date"), ("total\na,lots", "is not a number")])
def test_a_label_of_another_type_is_refused(tmp_path, text, cause):
    with pytest.raises(ConfigError, match=f"row 2: .* {cause}"):
        LabelFile(saved(tmp_path, "a.csv", f"source,{text}"), SHAPE, None)


LINES = {"type": "array", "items": {"properties": {"n": {"type": "integer", "minimum": 0}}}}
BILL = Schema({"properties": {"shop": STRING, "total": {"type": "number"}, "lines": LINES}})


def test_a_table_with_a_row_for_each_item_is_a_file_of_labels(tmp_path):
    text = "source,total,lines.n\na,7.500E+01,1\na,75,1\na,75,2\nb,n/a,"
    assert [label.record for label in LabelFile(saved(tmp_path, "a.csv", text), BILL.shape, None).labels] == [
        {"total": 75, "lines": [{"n": 1}, {"n": 1}, {"n": 2}]},
        {"total": None, "lines": []},
    ]


def test_only_checked_corrections_count_and_none_is_lost_silently(tmp_path):
    stale = {"shop": "Old", "total": 5, "lines": [], "totl": 1}
    rows = [{"source": "a.txt", "answer": stale, "unchecked": ["/shop", "/lines"]}, {"source": "typo.txt", "total": 1}]
    rows.append({"source": "b.txt", "lines": [{"n": -1}]})
    corrections = Corrections(saved(tmp_path, "a.jsonl", "\n".join(map(json.dumps, rows))), BILL, None)
    found = result({"shop": "New", "total": 4, "lines": [{"n": 1}]}, shop=0.5, total=0.5, lines_0_n=0.5) | {"text": ""}
    corrected = corrections.applied_to(found)
    assert corrected["record"] == found["record"] | {"total": 5}
    assert [field["confidence"] for field in corrected["fields"].values()] == [0.5, 1, 0.5]
    assert "row 3 breaks the schema" in corrections.applied_to(found | {"source": "b.txt"})["error"]
    assert [each in " ".join(corrections.notes()) for each in ("2 of 3", "row 2", "totl")] == [True] * 3


def test_no_two_rows_have_one_id(tmp_path):
    first, second = documents_in([saved(tmp_path, "a.csv", "id,note\n007,a\n007,b")], "note", "id")
    assert first.source.endswith("a.csv#007") and "an earlier row has the same 'id'" in second.fault


def test_the_nearest_examples_are_never_the_document_itself():
    texts = ["Acme bakery, Leeds", "Acme bakery, York", "Zenith garage", "Dentist", "Florist"]
    nearest = Examples([Example(text, "{}") for text in texts]).nearest(texts[0], "Acme  bakery,\nLeeds", 2)
    assert nearest[0].text == texts[1] and len(nearest) == 2


def test_an_example_spells_its_dates_as_its_text_does():
    example = Example("Acme, 22/04/17", json.dumps(RECORD))
    assert json.loads(example.answer_as_spelt(SHAPE)) == RECORD | {"day": "22/04/17"}
    assert example.quotes("day") and not example.quotes("total")


def test_a_pydantic_class_is_a_schema_with_its_validators(tmp_path):
    source = """from __future__ import annotations
from pydantic import BaseModel, field_validator
class Bill(BaseModel):
    lines: list[Line]
class Line(BaseModel):
    n: int
    @field_validator("n")
    def even(cls, n):
        assert n % 2 == 0, "odd"
"""
    schema = load_schema(f"{saved(tmp_path, 'bill.py', source)}:Bill")
    assert schema.shape.properties["lines"].items.properties["n"].types == {"integer"}
    assert "Bill.lines.0.n" in schema.objections({"lines": [{"n": 1}]})[0]


@pytest.mark.parametrize(
    ("text", "cause"),
    [("{", "not valid JSON"), ('{"total": "number"}', "declares no fields"), ('{"type": "text"}', r"at \$.type")],
)
def test_a_bad_schema_names_its_cause(tmp_path, text, cause):
    with pytest.raises(ConfigError, match=cause):
        load_schema(saved(tmp_path, "a.json", text))


def result(record, **confidences):
    fields = {"/" + name.replace("_", "/"): {"confidence": each} for name, each in confidences.items()}
    return {"source": "a.txt", "record": record, "fields": fields, "warnings": [], "error": None}


def cells_of(path):
    if path.suffix == ".csv":
        with path.open(encoding="utf-8-sig", newline="") as file:
            return list(csv.reader(file))
    return [[cell.value for cell in row] for row in openpyxl.load_workbook(path).active]


@pytest.mark.parametrize("text", ["=1+1", "+1", "-2+3", "@SUM(A1)", "\t=1", " =1"])
def test_a_text_never_becomes_a_formula(tmp_path, text):
    results = [result({"shop": {"name": text}, "total": -2.5})]
    for suffix in ("csv", "xlsx"):
        write_output(tmp_path / f"a.{suffix}", results, Table(SHAPE, None))
    assert cells_of(tmp_path / "a.csv")[1][1:4] == [f"'{text}", "", "-2.5"]
    row = openpyxl.load_workbook(tmp_path / "a.xlsx").active[2]
    assert [(cell.value, cell.data_type) for cell in (row[1], row[3])] == [(text, "s"), (-2.5, "n")]
    assert LabelFile(tmp_path / "a.csv", SHAPE, None).labels[0].record["shop"]["name"] == text


def test_a_row_for_each_item_of_a_list(tmp_path):
    lines = {"type": "array", "items": {"properties": {"n": {"type": "integer"}}}}
    shape = Schema({"properties": {"error": STRING, "lines": lines}}).shape
    full = result({"error": "a\x07", "lines": [{"n": 1}, {"n": 10**17}]}, error=0.8, lines_0_n=0.9, lines_1_n=0.2)
    write_output(path := tmp_path / "a.xlsx", [full, result(None) | {"error": "bad"}], Table(shape, "lines"))
    assert cells_of(path) == [
        ["source", "record.error", "lines.n", "lowest_confidence", "least_certain", "warnings", "error"],
        ["a.txt", "a\ufffd", 1, 0.8, "error", None, None],
        ["a.txt", "a\ufffd", str(10**17), 0.2, "lines.n", None, None],
        ["a.txt", None, None, None, None, None, "bad"],
    ]
    with pytest.raises(ConfigError, match="the schema's lists are: lines"):
        Table(shape, "items")


def test_the_client_needs_nothing_of_the_engine():
    absent = "import sys; sys.modules |= dict.fromkeys(['torch', 'lark', 'llguidance', 'xgrammar'])"
    subprocess.run([sys.executable, "-c", f"{absent}; import bulkhead.extraction.api"], check=True)
