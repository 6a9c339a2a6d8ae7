"""The request fields that ask for a guide: `response_format`, vLLM's `structured_outputs`, and other servers'."""

import difflib
import itertools
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from bulkhead_render.errors import GuideError, RequestError
from bulkhead_render.guide import Guide
from bulkhead_render.inputs import as_bool, as_object, load_json, load_object, nests_deeper, shown
from bulkhead_render.translation.places import mark_unlabelled

MAX_GUIDE_LENGTH = 1 << 20
MAX_GUIDE_DEPTH = 100

_KINDS = ("json", "regex", "choice", "grammar", "json_object", "structural_tag")
_FLAGS = ("disable_any_whitespace", "disable_additional_properties", "confidence")
ON_MAX_TOKENS = ("cut", "close")
SHOW_SCHEMA = ("auto", "always", "never")
_WORDS = {"on_max_tokens": ON_MAX_TOKENS, "show_schema": SHOW_SCHEMA}
_ENGINE_CHOICES = ("backend", "disable_fallback")  # they pick vLLM's grammar engine, and say nothing of the answer
_TOP_LEVEL_KINDS = {
    **{f"guided_{kind}": kind for kind in _KINDS[:4]},
    # As SGLang and llama.cpp call them:
    **{"json_schema": "json", "regex": "regex", "ebnf": "grammar", "grammar": "grammar"},
    "structural_tag": "structural_tag",
}
_FIELDS = ("response_format", "structured_outputs", "guided_decoding", "format", *_TOP_LEVEL_KINDS)
_MISPLACED = ("guided_decoding_guide_type", "on_max_tokens", "show_schema")
GUIDE_FIELDS = (*_FIELDS, *_MISPLACED, "confidence")
"""Those of a chat body that are read as a guide or its option, or refused as a misplaced one."""


@dataclass(frozen=True)
class GuideOptions:
    """They hold for whichever guide the request ends up with. None leaves the choice to the server."""

    any_whitespace: bool = False
    disable_additional_properties: bool = True
    on_max_tokens: str | None = None
    show_schema: str | None = None
    confidence: bool | None = None

    def applied_to(self, guide: Guide) -> Guide:
        closes = self.on_max_tokens == "close"
        return replace(
            guide,
            any_whitespace=self.any_whitespace,
            disable_additional_properties=self.disable_additional_properties,
            closes=closes,
            must_close=closes,
        )

    def as_fields(self) -> dict[str, Any]:
        """The options as keys of a `structured_outputs` object."""
        fields = {key: value for key, value in asdict(self).items() if value is not None}
        return {"disable_any_whitespace": not fields.pop("any_whitespace"), **fields}


def parse_guide(options: Mapping[str, Any] | str, name: str = "structured_outputs") -> Guide | None:
    """The guide that a `structured_outputs` object, or its JSON text, asks for. None if it holds only options."""
    guides, given = _structured_outputs(load_object(options, name, GuideError), name)
    return _only_guide(guides, _guide_options(given))


def request_guide(body: Mapping[str, Any]) -> tuple[Guide | None, GuideOptions]:
    """The guide of a chat body, from whichever field holds it."""
    _refuse_misplaced_guides(body)
    guides: dict[str, Guide] = {}
    given: dict[str, Any] = {}
    for name in ("guided_decoding", "structured_outputs"):
        if body.get(name) is not None:
            found, options = _structured_outputs(as_object(body[name], name, GuideError), name)
            guides, given = guides | found, given | options
    for name, kind in _TOP_LEVEL_KINDS.items():
        if body.get(name) or (name.startswith("guided_") and body.get(name) is not None):
            guides[name] = _guide(kind, body[name], name)
    if body.get("format") and body["format"] != "text":  # Ollama's
        guides["format"] = _guide("json_object" if body["format"] == "json" else "json", body["format"], "format")
    if body.get("response_format") is not None and (guide := _response_format(body["response_format"])):
        guides["response_format"] = guide
    guide_options = _guide_options(given)
    return _only_guide(guides, guide_options), guide_options


def guide_source(value: Any, name: str) -> str:
    """The JSON text of a guide, within the limits. Keys keep their order, which is the order of the answer."""
    source = _limited(json.dumps(value, ensure_ascii=False), name)
    if source.count("{") + source.count("[") > MAX_GUIDE_DEPTH and nests_deeper(value, MAX_GUIDE_DEPTH):
        raise GuideError(f"{name} nests deeper than {MAX_GUIDE_DEPTH} levels")
    return source


def _refuse_misplaced_guides(body: Mapping[str, Any]) -> None:
    """Unknown fields are ignored, as OpenAI's clients expect; but one that was meant as a guide must not be."""
    for holder in ("extra_body", "sampling_params"):
        if isinstance(extra := body.get(holder), dict) and (found := [key for key in _FIELDS if extra.get(key)]):
            raise GuideError(f"{holder}.{found[0]} belongs at the top of the body")
    for key in itertools.islice((key for key in body if key not in _FIELDS and body[key]), 256):
        misspelt = key[:3] in ("res", "str", "gui") and difflib.get_close_matches(key[:64], _FIELDS, cutoff=0.85)
        if misspelt or key in _MISPLACED or (key == "confidence" and body[key] is True):
            where = "a guide goes in response_format or structured_outputs, and its options in structured_outputs"
            raise GuideError(f"{shown(key)} is not a field here: {where}")


def _limited(source: str, name: str) -> str:
    if len(source) > MAX_GUIDE_LENGTH:
        raise GuideError(f"{name} has {len(source)} characters; the limit is {MAX_GUIDE_LENGTH}")
    return source


def _only_guide(guides: dict[str, Guide], options: GuideOptions) -> Guide | None:
    if any(guide.kind == "json_schema" for guide in guides.values()):  # a schema says all that JSON mode does
        guides = {name: guide for name, guide in guides.items() if guide.kind != "json_object"}
    if len(set(guides.values())) > 1:
        raise GuideError(f"a request takes one guide, but this one has {' and '.join(guides)}")
    return options.applied_to(next(iter(guides.values()))) if guides else None


def _guide_options(given: dict[str, Any]) -> GuideOptions:
    others = {key: value for key, value in given.items() if key != "disable_any_whitespace"}
    return GuideOptions(any_whitespace=not given.get("disable_any_whitespace", True), **others)


def _structured_outputs(fields: dict[str, Any], name: str) -> tuple[dict[str, Guide], dict[str, Any]]:
    """The guides, and the options that were given."""
    guides, options = {}, dict[str, Any]()
    for key, value in fields.items():
        path = f"{name}.{key}"
        if value is None or key.startswith("_") or key in _ENGINE_CHOICES:
            continue
        if key in _FLAGS:
            options[key] = as_bool(value, path)
        elif key in _WORDS:
            options[key] = str(value).strip().lower()
            if options[key] not in _WORDS[key]:
                raise GuideError(f"{path} must be one of {', '.join(_WORDS[key])}, not {shown(value)}")
        elif key == "whitespace_pattern":
            raise GuideError(f"{path} is not supported; for the model's own, set disable_any_whitespace to false")
        elif key not in _KINDS:
            known = ", ".join((*_KINDS, *_FLAGS, *_WORDS))
            raise GuideError(f"{name} has an unknown key {shown(key)}; it takes {known}")
        elif key != "json_object" or as_bool(value, path):
            guides[path] = _guide(key, value, path)
    return guides, options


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
    named = as_object(fields.get("json_schema"), "response_format.json_schema", GuideError)
    if (schema := named.get("schema")) is None:
        raise GuideError("response_format.json_schema.schema is missing")
    if isinstance(schema, dict) and isinstance(named.get("description"), str):  # it is meant for the model
        schema = {"description": named["description"]} | schema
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
        tag = json.loads(guide_source(_structural_tag(as_object(value, name, GuideError), name), name))
        mark_unlabelled(tag["format"])
        return Guide("structural_tag", guide_source(tag, name))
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
    tags = []
    for structure in structures:
        content = {"type": "json_schema", "json_schema": structure.get("schema")}
        tags.append({"type": "tag", "begin": structure.get("begin"), "content": content, "end": structure.get("end")})
    triggered = {"type": "triggered_tags", "triggers": tag.get("triggers"), "tags": tags}
    return {"type": "structural_tag", "format": triggered}
