"""The request fields that ask for a guide: `response_format`, and vLLM's `structured_outputs` in its spellings."""

import difflib
import itertools
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from bulkhead_render.errors import GuideError, RequestError
from bulkhead_render.guide import Guide
from bulkhead_render.inputs import as_bool, as_object, load_json, load_object, nests_deeper, shown

MAX_GUIDE_LENGTH = 1 << 20
MAX_GUIDE_DEPTH = 100

_KINDS = ("json", "regex", "choice", "grammar", "json_object", "structural_tag")
_OPTIONS = ("disable_any_whitespace", "disable_additional_properties")
_ENGINE_CHOICES = ("backend", "disable_fallback")  # they pick vLLM's grammar engine, and say nothing of the answer
_FIELDS = ("response_format", "structured_outputs", "guided_decoding", *(f"guided_{kind}" for kind in _KINDS[:4]))
_OTHER_SERVERS_FIELDS = ("json_schema", "grammar", "regex", "structural_tag", "guided_decoding_guide_type")


@dataclass(frozen=True)
class GuideOptions:
    """How JSON is written, in whichever guide the request ends up with."""

    any_whitespace: bool = False
    disable_additional_properties: bool = True

    def applied_to(self, guide: Guide) -> Guide:
        return replace(
            guide, any_whitespace=self.any_whitespace, disable_additional_properties=self.disable_additional_properties
        )


def parse_guide(options: Mapping[str, Any] | str, name: str = "structured_outputs") -> Guide | None:
    """The guide that a `structured_outputs` object, or its JSON text, asks for. None if it holds only options."""
    guides, guide_options = _structured_outputs(load_object(options, name, GuideError), name)
    return _only_guide(guides, guide_options)


def request_guide(body: Mapping[str, Any]) -> tuple[Guide | None, GuideOptions]:
    """The guide of a chat body, from whichever field holds it."""
    _refuse_misplaced_guides(body)
    guides: dict[str, Guide] = {}
    options = GuideOptions()
    for name in ("guided_decoding", "structured_outputs"):
        if body.get(name) is not None:
            found, options = _structured_outputs(as_object(body[name], name, GuideError), name)
            guides |= found
    for kind in ("json", "regex", "choice", "grammar"):
        if body.get(name := f"guided_{kind}") is not None:
            guides[name] = _guide(kind, body[name], name)
    if body.get("response_format") is not None and (guide := _response_format(body["response_format"])):
        guides["response_format"] = guide
    return _only_guide(guides, options), options


def guide_source(value: Any, name: str) -> str:
    """The JSON text of a guide, within the limits. Keys keep their order, which is the order of the answer."""
    source = _limited(json.dumps(value, ensure_ascii=False), name)
    if source.count("{") + source.count("[") > MAX_GUIDE_DEPTH and nests_deeper(value, MAX_GUIDE_DEPTH):
        raise GuideError(f"{name} nests deeper than {MAX_GUIDE_DEPTH} levels")
    return source


def _refuse_misplaced_guides(body: Mapping[str, Any]) -> None:
    """Unknown fields are ignored, as OpenAI's clients expect; but one that was meant as a guide must not be."""
    if isinstance(extra := body.get("extra_body"), dict) and (found := [key for key in _FIELDS if extra.get(key)]):
        raise GuideError(f"extra_body.{found[0]} belongs at the top of the body; only an SDK moves it there")
    for key in itertools.islice((key for key in body if key not in _FIELDS and body[key]), 256):
        misspelt = key[:3] in ("res", "str", "gui") and difflib.get_close_matches(key[:64], _FIELDS, cutoff=0.85)
        if misspelt or key in _OTHER_SERVERS_FIELDS:
            raise GuideError(f"{shown(key)} is not a field here: give a guide in response_format or structured_outputs")


def _limited(source: str, name: str) -> str:
    if len(source) > MAX_GUIDE_LENGTH:
        raise GuideError(f"{name} has {len(source)} characters; the limit is {MAX_GUIDE_LENGTH}")
    return source


def _only_guide(guides: dict[str, Guide], options: GuideOptions) -> Guide | None:
    if len(set(guides.values())) > 1:
        raise GuideError(f"a request takes one guide, but this one has {' and '.join(guides)}")
    return options.applied_to(next(iter(guides.values()))) if guides else None


def _structured_outputs(fields: dict[str, Any], name: str) -> tuple[dict[str, Guide], GuideOptions]:
    guides = {}
    flags = dict.fromkeys(_OPTIONS, True)
    for key, value in fields.items():
        path = f"{name}.{key}"
        if value is None or key.startswith("_") or key in _ENGINE_CHOICES:
            continue
        if key in _OPTIONS:
            flags[key] = as_bool(value, path)
        elif key == "whitespace_pattern":
            raise GuideError(f"{path} is not supported; for free whitespace, set disable_any_whitespace to false")
        elif key not in _KINDS:
            raise GuideError(f"{name} has an unknown key {shown(key)}; it takes {', '.join(_KINDS + _OPTIONS)}")
        elif key != "json_object" or as_bool(value, path):
            guides[path] = _guide(key, value, path)
    return guides, GuideOptions(not flags["disable_any_whitespace"], flags["disable_additional_properties"])


def _response_format(value: Any) -> Guide | None:
    fields = {"type": value} if value in ("text", "json_object") else as_object(value, "response_format")
    kind = fields.get("type")
    if kind == "text":
        return None
    if kind == "structural_tag":
        return _guide(kind, fields, "response_format")
    if kind not in ("json_object", "json_schema"):
        raise RequestError(
            f"response_format.type must be text, json_object, json_schema or structural_tag, not {shown(kind)}"
        )
    if fields.get("schema") is not None:  # where llama.cpp and the Responses API put it
        return _guide("json", fields["schema"], "response_format.schema")
    if kind == "json_object":
        return Guide("json_object")
    schema = as_object(fields.get("json_schema"), "response_format.json_schema", GuideError).get("schema")
    if schema is None:
        raise GuideError("response_format.json_schema.schema is missing")
    return _guide("json", schema, "response_format.json_schema.schema")


def _guide(kind: str, value: Any, name: str) -> Guide:
    if kind == "json_object":
        return Guide("json_object")
    if kind in ("regex", "grammar"):
        if not isinstance(value, str) or not value:
            raise GuideError(f"{name} must be a string that is not empty, not {shown(value)}")
        source = _limited(value.removeprefix("\ufeff"), name)
        return Guide("regex" if kind == "regex" else "grammar", source)
    if isinstance(value, str):
        value = load_json(value, name, GuideError)
    if kind == "choice":
        if not isinstance(value, list) or not value or not all(isinstance(choice, str) for choice in value):
            raise GuideError(f"{name} must be a list of one or more strings, not {shown(value)}")
        return Guide("choice", guide_source(value, name))
    if kind == "structural_tag":
        return Guide("structural_tag", guide_source(_structural_tag(as_object(value, name, GuideError), name), name))
    if not isinstance(value, dict | bool):
        raise GuideError(f"{name} must be a JSON schema, not {shown(value)}")
    return Guide("json_schema", guide_source(value, name))


def _structural_tag(tag: dict[str, Any], name: str) -> dict[str, Any]:
    """The tag in xgrammar's present format, also where it came in the older one of `structures` and `triggers`."""
    if isinstance(tag.get("format"), dict):
        return {"type": "structural_tag", "format": tag["format"]}
    structures = tag.get("structures")
    if not isinstance(structures, list) or not all(isinstance(structure, dict) for structure in structures):
        raise GuideError(f"{name} needs a format object, or a list of structures and their triggers")
    tags = [
        {
            "type": "tag",
            "begin": structure.get("begin"),
            "content": {"type": "json_schema", "json_schema": structure.get("schema")},
            "end": structure.get("end"),
        }
        for structure in structures
    ]
    triggered = {"type": "triggered_tags", "triggers": tag.get("triggers"), "tags": tags}
    return {"type": "structural_tag", "format": triggered}
