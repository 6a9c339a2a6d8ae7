"""From results to the page. Its script gets them as JSON, and shows them only as text."""

import base64
import hashlib
import json
from collections.abc import Sequence
from contextlib import closing
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

from bulkhead.batch.journal import Json
from bulkhead.documents.content import DocumentError
from bulkhead.documents.helper import DocumentReader
from bulkhead.errors import ConfigError
from bulkhead.extraction.inputs import Document
from bulkhead.extraction.pointers import child
from bulkhead.extraction.schemas import Shape, inferred_schema
from bulkhead.extraction.store import replacing

MAX_DOCUMENTS = 5000
MAX_BYTES = 128 << 20


def write_page(path: Path, results: Sequence[Json], results_path: Path) -> int:
    """Returns how many documents it holds: all, or else the least certain."""
    if path.suffix.lower() not in (".html", ".htm"):
        raise ConfigError(f"the page's name must end in .html, not be {path}")
    if not (records := [result["record"] for result in results if result["record"] is not None]):
        raise ConfigError(f"{results_path} has no record to review")
    shape, documents, size = Shape.of(inferred_schema(records)), list[str](), 0
    with closing(DocumentReader()) as reader:
        for result in sorted(results, key=_lowest_confidence)[:MAX_DOCUMENTS]:
            document = json.dumps(_document(result, shape, reader))
            if (size := size + len(document)) > MAX_BYTES and documents:
                break
            documents.append(document)
    name = json.dumps(results_path.stem)
    data = f'{{"name": {name}, "documents": [{",".join(documents)}]}}'.replace("<", "\\u003c")
    template, style, script = (
        files(__package__).joinpath(f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    page = Template(template).substitute(
        style=style, script=script, data=data, style_hash=_hash(style), script_hash=_hash(script)
    )
    with replacing(path, results_path.stat().st_mode & 0o666) as new:
        new.write_text(page, encoding="utf-8")
    return len(documents)


def _hash(source: str) -> str:
    return base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()


def _lowest_confidence(result: Json) -> float:
    return float(min((field["confidence"] for field in result["fields"].values()), default=0))


def _document(result: Json, shape: Shape, reader: DocumentReader) -> Json:
    """Its `key` names its corrections in the browser's storage, which hold only for this text and this record."""
    notes, images = [*filter(None, [result["error"]]), *result["warnings"]], []
    if result.get("scans"):
        try:
            content = Document(result["source"], Path(result["source"])).read(reader, takes_images=True)
            images = [scan.url for scan in content.scans]
        except DocumentError as error:
            notes.append(f"Its scanned pages cannot be shown, since they are read from its source: {error}")
    text, record = result["text"] or "", result["record"]
    identity = json.dumps(
        [result["source"], text, record, [name for name, each in result["fields"].items() if "checked" in each]]
    )
    tree = _node(record, shape, "", result["fields"]) if record is not None else _blank(shape, "")
    return {
        "key": hashlib.sha256(identity.encode()).hexdigest()[:32],
        "source": result["source"],
        "text": text,
        "images": images,
        "notes": notes,
        "places": {pointer: _place(field) for pointer, field in result["fields"].items()},
        "tree": tree if record is not None or text or images else {"fields": []},
    }


def _place(field: Json) -> Json:
    span = field.get("span")
    return {"confidence": field["confidence"], "span": span and [span["start"], span["end"]], "page": field.get("page")}


def _node(value: Any, shape: Shape, pointer: str, fields: Json) -> Json:
    """An object, a list or a leaf. A leaf's value stays JSON text, since a browser would round a long number."""
    if isinstance(value, dict) and value:
        inner = (
            (name, _node(each, shape.property(name), child(pointer, name), fields)) for name, each in value.items()
        )
        return {"fields": list(inner)}
    is_checked = bool(fields.get(pointer, {}).get("checked"))
    leaf = {"id": pointer, "json": json.dumps(value, ensure_ascii=False), "kind": _kind(shape), "checked": is_checked}
    if not isinstance(value, list):
        return leaf
    items = [_node(item, shape.items, child(pointer, index), fields) for index, item in enumerate(value)]
    return {"items": items, "blank": _blank(shape.items, ""), "empty": leaf | {"json": "[]"}}


def _blank(shape: Shape, pointer: str) -> Json:
    if shape.properties:
        return {"fields": [(name, _blank(inner, child(pointer, name))) for name, inner in shape.properties.items()]}
    return _node([] if "array" in shape.types else None, shape, pointer, {})


def _kind(shape: Shape) -> str:
    types = shape.types - {"null"}
    if types and types <= {"integer", "number"}:
        return "number"
    if types == {"boolean"}:
        return "boolean"
    if types & {"object", "array"}:
        return "json"
    return "date" if shape.is_date() else "string"
