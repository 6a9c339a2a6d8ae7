"""The operator's settings: `model.json`, and what overrides it. docs/configuration.md explains each."""

import difflib
import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from bulkhead.config.vllm import MOST_GUESSES, from_vllm
from bulkhead.errors import ConfigError, RenderError, first_line
from bulkhead_render import Renderer
from bulkhead_render.hub import model_folder
from bulkhead_render.inputs import load_json, shown
from bulkhead_render.options import PromptOptions, ShowSchema
from bulkhead_render.request.locales import locale_tag

log = logging.getLogger(__name__)

OVERRIDES_VARIABLE = "BULKHEAD_SETTINGS"
"""The environment variable whose JSON object overrides `model.json`. Flags reach Triton's stub through it."""
MODEL_OVERRIDES_VARIABLE = "BULKHEAD_MODEL_SETTINGS"
"""The same for a Triton with several engines: an object for each, under its name there."""
STOP_FILE_VARIABLE = "BULKHEAD_STOP_FILE"
"""Names a file that the launcher creates when a drain's time is up. Triton does not tell a model that it is exiting."""
RANK_SECRET_VARIABLE = "BULKHEAD_RANK_SECRET"
_SHORTEST_SECRET = 16


class StructuredOutputs(BaseModel):
    """For requests that do not say."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    on_max_tokens: Literal["cut", "close"] = "cut"
    show_schema: ShowSchema = "auto"
    confidence: bool = False
    locale: str | None = None

    @field_validator("locale")
    @classmethod
    def _known_locale(cls, tag: str | None) -> str | None:
        return tag and locale_tag(tag)


class Settings(PromptOptions):
    """None leaves a value to the model or the device."""

    model_config = ConfigDict(protected_namespaces=())

    model: str = Field(min_length=1)
    revision: str | None = None
    served_model_name: tuple[str, ...] = ()
    task: Literal["auto", "generate", "embed"] = "auto"
    lora_modules: dict[str, str] = Field(default_factory=dict)
    max_cpu_loras: int = Field(16, ge=1)

    device: Literal["auto", "cpu", "cuda"] = "auto"
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    quantization: str | None = None
    kernels: Literal["auto", "torch"] = "auto"
    num_threads: int | None = Field(None, ge=1, le=1024)
    enforce_eager: bool = False
    tensor_parallel_size: int = Field(1, ge=1, le=64)
    pipeline_parallel_size: int = Field(1, ge=1, le=64)
    nnodes: int = Field(1, ge=1, le=4096)
    master_addr: str = "127.0.0.1"
    master_port: int = Field(29501, ge=1, le=65535)

    max_model_len: int | None = Field(None, ge=2)
    max_num_seqs: int | None = Field(None, ge=1, le=4096)
    max_num_batched_tokens: int | None = Field(None, ge=1, le=2**17)
    max_queued_seqs: int = Field(1024, ge=0, le=2**16)
    kv_cache_tokens: int | None = Field(None, ge=16)
    gpu_memory_utilization: float = Field(0.9, gt=0, le=1)
    memory_share: float = Field(1, gt=0, le=1)
    enable_prefix_caching: bool = True
    step_timeout_seconds: float | None = Field(None, ge=1, le=86400)
    log_requests: bool = False

    generation_config: Literal["none", "auto"] = "none"
    override_generation_config: dict[str, Any] = Field(default_factory=dict)

    proposers: tuple[Literal["forced", "ngram", "suffix"], ...] = ("forced", "ngram", "suffix")
    draft_model: str | None = None
    draft_method: Literal["auto", "eagle3", "mtp"] = "auto"
    max_guesses: int = Field(4, ge=1, le=MOST_GUESSES)
    max_draft_tokens: int = Field(16, ge=0, le=64)

    structured_outputs: StructuredOutputs = StructuredOutputs()
    thinking_token_budget: int | None = Field(None, ge=0)
    guide_cache_mb: int = Field(256, ge=1)
    guide_memory_mb: int = Field(2048, ge=64)

    image_cache_mb: int = Field(256, ge=0)

    @field_validator("served_model_name", "proposers", "allowed_media_domains", mode="before")
    @classmethod
    def _one_or_many(cls, value: object) -> object:
        return (value,) if isinstance(value, str) else value

    @field_validator("structured_outputs", "override_generation_config", "mm_processor_kwargs", mode="before")
    @classmethod
    def _object_or_text(cls, value: object) -> object:
        value = json.loads(value) if isinstance(value, str) else value
        return {key: item for key, item in value.items() if item is not None} if isinstance(value, dict) else value

    @field_validator("dtype", mode="before")
    @classmethod
    def _other_spellings(cls, value: object) -> object:
        spellings = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32", "float": "float32"}
        return spellings.get(str(value), value)

    @model_validator(mode="after")
    def _check_ranks(self) -> "Settings":
        if self.world_size % self.nnodes:
            raise ValueError(
                f"nnodes is {self.nnodes}, which does not divide the {self.world_size} ranks "
                "of tensor_parallel_size times pipeline_parallel_size"
            )
        return self

    @model_validator(mode="after")
    def _check_drafts(self) -> "Settings":
        if self.draft_method == "mtp" and self.draft_model not in (None, self.model):
            raise ValueError("an MTP layer comes from the model's own checkpoint, so it takes no draft_model")
        if self.draft_method == "eagle3" and not self.draft_model:
            raise ValueError("eagle3 needs the name of its head, as draft_model or speculative_config.model")
        return self

    @model_validator(mode="after")
    def _check_adapters(self) -> "Settings":
        if self.lora_modules and self.world_size > 1:
            raise ValueError("lora_modules cannot be combined with tensor_parallel_size or pipeline_parallel_size")
        if taken := [name for name in self.lora_modules if name in ("", "llm", self.model, *self.served_model_name)]:
            raise ValueError(f"lora_modules: {taken[0]!r} cannot name an adapter, since it names the model")
        return self

    @property
    def world_size(self) -> int:
        """How many processes share the model."""
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def has_draft_runner(self) -> bool:
        return bool(self.draft_model) or self.draft_method == "mtp"

    def embeds(self) -> bool:
        """Whether it is an embedding model, and not a language model. This may download the model's small files."""
        try:
            embeds = self.task == "embed" or (
                self.task == "auto" and Path(model_folder(self.model, self.revision), "modules.json").exists()
            )
        except OSError as error:
            raise ConfigError(str(error)) from None
        given = [key for key in ("lora_modules", "draft_model", "chat_template") if getattr(self, key)]
        if self.has_draft_runner:
            given.append("draft_method")
        if embeds and given:
            raise ConfigError(
                f"{self.model!r} is an embedding model, so it takes no {given[0]}; "
                "such a flag belongs to the --model before it"
            )
        return embeds

    def on_instance(self, kind: str) -> "Settings":
        """`auto` follows the kind of the Triton instance, so that one for a GPU never quietly runs on the CPU."""
        device = {"CPU": "cpu", "GPU": "cuda"}.get(kind, "auto")
        return self.model_copy(update={"device": device}) if self.device == "auto" else self

    def renderer(self) -> Renderer:
        """The one renderer of these settings, for the `llm` model, the `render` model and the gateway alike."""
        options = self.model_dump(include=set(PromptOptions.model_fields))
        options |= {"show_schema": self.structured_outputs.show_schema, "max_model_len": self.max_model_len}
        try:
            return Renderer.from_pretrained(self.model, revision=self.revision, **options)
        except (RenderError, OSError) as error:
            raise ConfigError(first_line(error)) from error
        except ValueError as error:
            raise ConfigError(f"cannot load the tokenizer of {self.model!r}: {first_line(error)}") from error


_SEE_KEYS = "; docs/configuration.md lists the keys"
_KEYS = (*Settings.model_fields, *(f"structured_outputs.{key}" for key in StructuredOutputs.model_fields))


def load_settings(
    path: Path, overrides: Mapping[str, Any] | None = None, *, warn: bool = False, environment: bool = True
) -> Settings:
    """Read a `model.json`. The environment overrides it, and `overrides` both. `warn` logs the ignored keys."""
    values = _our_keys(read_json_object(path), str(path), warn)
    given = with_environment(overrides or {}) if environment else dict(overrides or {})
    outside = _our_keys(given, "settings", warn)
    values = {key: value for key, value in values.items() if given.get(key, value) is not None}  # null is the default
    enabled = outside.pop("enable_lora", values.pop("enable_lora", None))
    if "lora_modules" not in values and "lora_modules" not in given:
        values |= _listed_adapters(path.with_name("multi_lora.json"), enabled)
    try:
        return Settings(**_with_paths_resolved(values, path.parent) | _with_paths_resolved(outside, Path.cwd()))
    except ValidationError as error:
        problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        named = problem["loc"][:1] or [key for key in Settings.model_fields if key in problem["msg"]]
        raise ConfigError(f"{'settings' if outside.keys() & named else path}: {_explain(problem)}") from None


def versions_of(model: Path) -> list[Path]:
    """The `model.json` of each version in a Triton model's folder, the newest last."""
    files = (file for file in model.glob("*/model.json") if file.parent.name.isdecimal())
    return sorted(files, key=lambda file: int(file.parent.name))


def with_environment(overrides: Mapping[str, Any]) -> dict[str, Any]:
    return _json_object(os.environ.get(OVERRIDES_VARIABLE, "").strip() or "{}", OVERRIDES_VARIABLE) | dict(overrides)


def model_overrides(name: str) -> dict[str, Any]:
    """The launcher's for the engine of that name, where it runs several."""
    return dict(json.loads(os.environ.get(MODEL_OVERRIDES_VARIABLE, "{}")).get(name, {}))


def rank_secret() -> bytes:
    if len(key := os.environ.get(RANK_SECRET_VARIABLE, "").strip()) < _SHORTEST_SECRET:
        raise ConfigError(
            f"ranks on several machines need the same {RANK_SECRET_VARIABLE} in each one's environment, "
            f"of at least {_SHORTEST_SECRET} characters"
        )
    return key.encode()


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def read_json_object(path: Path) -> dict[str, Any]:
    return _json_object(read_text(path), str(path))


def _json_object(text: str, name: str) -> dict[str, Any]:
    try:
        values = load_json(text, name)
    except RenderError as error:
        raise ConfigError(error.reason) from None
    if not isinstance(values, dict):
        raise ConfigError(f"{name} must hold a JSON object")
    return values


def _our_keys(given: Mapping[str, Any], name: str, warn: bool) -> dict[str, Any]:
    try:
        values, ignored = from_vllm(given)
    except ValueError as error:
        raise ConfigError(f"{name}: {error}") from None
    if ignored and warn:
        log.warning("%s: ignoring vLLM's %s", name, ", ".join(ignored))
    return values


def _listed_adapters(file: Path, enabled: object) -> dict[str, Any]:
    """Triton's vLLM backend has them in this file. `enabled` is its `enable_lora`, which we do not insist on."""
    if str(enabled).lower() in ("false", "0", "") or (enabled is None and not file.exists()):
        return {}
    if not file.exists():
        raise ConfigError(f"{file.with_name('model.json')}: enable_lora needs lora_modules, or a {file.name} beside it")
    return {"lora_modules": read_json_object(file)}


def _with_paths_resolved(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Make the folders of models and adapters absolute, and replace the name of a template file by its text."""
    values = dict(values)
    for key in ("model", "draft_model"):
        if (
            isinstance(name := values.get(key), str)
            and name
            and os.path.isdir(found := folder / os.path.expanduser(name))
        ):
            values[key] = os.path.abspath(found)
    if isinstance(adapters := values.get("lora_modules"), str):
        adapters = _json_object(adapters, "lora_modules")
    if isinstance(adapters, dict):
        values["lora_modules"] = {
            name: _adapter_folder(path, folder) if isinstance(path, str) else path for name, path in adapters.items()
        }
    if isinstance(template := values.get("chat_template"), str) and "{" not in template:
        values["chat_template"] = read_text(file := folder / os.path.expanduser(template))
        if not values["chat_template"].strip():
            raise ConfigError(f"the chat template {file} is empty")
    return values


def _adapter_folder(path: str, folder: Path) -> str:
    """A relative path starts at `folder` or, as in the vLLM backend, at the working directory."""
    places = [os.path.abspath(start / os.path.expanduser(path)) for start in (folder, Path.cwd())]
    return next(filter(os.path.isdir, places), places[0])


def _explain(problem: Mapping[str, Any]) -> str:
    key = ".".join(step for step in problem["loc"] if isinstance(step, str))
    if not key:
        return str(problem["msg"]).removeprefix("Value error, ")
    if problem["type"] == "missing":
        return f"{key!r} is missing"
    if problem["type"] == "extra_forbidden":
        close = difflib.get_close_matches(key, _KEYS, n=1)
        return f"unknown key {shown(key)}" + (f"; did you mean {close[0]!r}?" if close else _SEE_KEYS)
    return f"{key} is {shown(problem['input'])}: {problem['msg'].removeprefix('Value error, ')}"
