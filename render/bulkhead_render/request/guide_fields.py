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
from bulkhead_render.request.locales import locale_tag
from bulkhead_render.translation.places import mark_unlabelled

MAX_GUIDE_LENGTH = 1 << 20
MAX_GUIDE_DEPTH = 100

_KINDS = ("json", "regex", "choice", "grammar", "json_object", "structural_tag")
_FLAGS = ("disable_any_whitespace", "disable_additional_properties", "confidence", "spans")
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
_FORMAT_HOLDERS = ("text", "output_config")
"""The Responses API's and Anthropic's objects that have a `format`."""
_OTHER_APIS = ("nvext", "output_format", *_FORMAT_HOLDERS)
_GEMINI_SCHEMAS = ("response_schema", "responseSchema", "response_json_schema", "responseJsonSchema")
_WRAPPER_KEYS = {"name", "strict", "schema", "description"}
_MISPLACED = ("guided_decoding_guide_type", "guided_decoding_guide", "on_max_tokens", "show_schema", *_GEMINI_SCHEMAS)
GUIDE_FIELDS = (*_FIELDS, *_OTHER_APIS, *_MISPLACED, "confidence", "spans", "locale")
"""Those of a chat body that are read as a guide or its option, or refused as a misplaced one."""


@dataclass(frozen=True)
class GuideOptions:
    """They hold for whichever guide the request ends up with. None leaves the choice to the server."""

    any_whitespace: bool = False
    disable_additional_properties: bool = True
    on_max_tokens: str | None = None
    show_schema: str | None = None
    confidence: bool | None = None
    spans: bool | None = None
    locale: str | None = None

    def applied_to(self, guide: Guide) -> Guide:
        closes = self.on_max_tokens == "close"
        return replace(
            guide,
            any_whitespace=self.any_whitespace,
            disable_additional_properties=self.disable_additional_properties,
            closes=closes,
            must_close=closes,
            locale=self.locale,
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
    for name, value in _formats(body).items():
        guides |= _response_format(value, name)
    nvext = as_object(body.get("nvext") or {}, "nvext", GuideError)  # NVIDIA NIM's
    for name, kind in _TOP_LEVEL_KINDS.items():
        if name.startswith("guided_") and nvext.get(name) is not None:
            guides[f"nvext.{name}"] = _guide(kind, nvext[name], f"nvext.{name}")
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
    for holder in ("extra_body", "sampling_params", "parameters", "generation_config", "generationConfig"):
        extra, names = body.get(holder), (*_FIELDS, "nvext", *_GEMINI_SCHEMAS)
        if isinstance(extra, dict) and (found := [key for key in names if extra.get(key)]):
            raise GuideError(
                f"{holder}.{found[0]} is not read: a guide belongs at the top of the body, as response_format"
            )
    for key in itertools.islice((key for key in body if key not in _FIELDS and body[key]), 256):
        misspelt = key[:3] in ("res", "str", "gui") and difflib.get_close_matches(key[:64], _FIELDS, cutoff=0.85)
        if misspelt or key in (*_MISPLACED, "locale") or (key in ("confidence", "spans") and body[key] is True):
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
        elif key == "locale":
            options[key] = _locale(value, path)
        elif key == "whitespace_pattern":
            raise GuideError(f"{path} is not supported; for the model's own, set disable_any_whitespace to false")
        elif key not in _KINDS:
            known = ", ".join((*_KINDS, *_FLAGS, *_WORDS, "locale"))
            raise GuideError(f"{name} has an unknown key {shown(key)}; it takes {known}")
        elif key != "json_object" or as_bool(value, path):
            guides[path] = _guide(key, value, path)
    return guides, options


def _locale(value: Any, path: str) -> str:
    try:
        return locale_tag(str(value))
    except ValueError as error:
        raise GuideError(f"{path} is {shown(value)}, but {error}") from None


def _formats(body: Mapping[str, Any]) -> dict[str, Any]:
    """`response_format`, and what other APIs have in its place."""
    formats = {name: body.get(name) for name in ("response_format", "output_format")}
    formats |= {
        f"{name}.format": body[name].get("format") for name in _FORMAT_HOLDERS if isinstance(body.get(name), dict)
    }
    return {name: value for name, value in formats.items() if value is not None}


def _response_format(value: Any, name: str) -> dict[str, Guide]:
    """Each that it has, by its path."""
    fields = {"type": value} if value in ("text", "json_object") else as_object(value, name)
    kind, guides = fields.get("type"), {}
    if kind == "structural_tag":
        return {name: _guide(kind, fields, name)}
    if kind not in ("text", "json_object", "json_schema"):
        raise RequestError(f"{name}.type must be text, json_object, json_schema or structural_tag, not {shown(kind)}")
    if fields.get("schema") is not None:  # where llama.cpp and the Responses API put it
        guides[f"{name}.schema"] = _named_schema(fields, name)
    if fields.get("json_schema") or (kind == "json_schema" and not guides):
        path = f"{name}.json_schema"
        guides[f"{path}.schema"] = _named_schema(as_object(fields.get("json_schema"), path, GuideError), path)
    if kind == "text" and guides:
        raise GuideError(f"{name}.type is text, but {next(iter(guides))} has a schema")
    return guides or ({name: Guide("json_object")} if kind == "json_object" else {})


def _named_schema(named: dict[str, Any], name: str) -> Guide:
    if (schema := named.get("schema")) is None:
        raise GuideError(f"{name}.schema is missing")
    if isinstance(schema, dict) and isinstance(named.get("description"), str):  # it is meant for the model
        schema = {"description": named["description"]} | schema
    return _guide("json", schema, f"{name}.schema")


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
    if isinstance(value, dict) and isinstance(value.get("schema"), dict) and value.keys() <= _WRAPPER_KEYS:
        return _named_schema(value, name)  # as a schema, OpenAI's wrapper would allow anything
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
