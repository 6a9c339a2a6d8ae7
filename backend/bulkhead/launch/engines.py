"""The models that a command serves: from its flags, and from a model repository."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bulkhead.config.settings import Settings, load_settings
from bulkhead.errors import ConfigError
from bulkhead.launch.repository import REPOSITORY, engine_names, find_engines
from bulkhead_render import Renderer

OWN_SETTINGS = (
    *("model", "revision", "served_model_name", "task", "lora_modules", "draft_model"),
    *("draft_method", "speculative_config", "chat_template", "family", "tool_call_format"),
)
"""These say something of one model. Any other flag holds for all that a command serves."""


@dataclass(frozen=True)
class EngineSpec:
    name: str
    """In Triton."""
    overrides: Mapping[str, Any]
    settings: Settings
    aliases: Sequence[str]
    """What it answers to on the gateway, its main name first."""

    def renderer(self) -> Renderer | None:
        return None if self.settings.embeds() else self.settings.renderer()


def engine_specs(
    repository: Path | None, worker_model: str | None, overrides: Sequence[Mapping[str, Any]], warn: bool = False
) -> list[EngineSpec]:
    """`overrides` has the flags of each `--model`. Without `repository`, each starts from the built-in `llm`."""
    if len(overrides) > 1 and (repository or worker_model):
        raise ConfigError(
            "several --model cannot be combined with --model-repository or --worker-model; "
            "`bulkhead init` writes a repository with several"
        )
    if repository:
        files = find_engines(repository, worker_model)
        shared = {key: value for key, value in overrides[0].items() if key not in OWN_SETTINGS}
        overrides = [overrides[0], *[shared] * (len(files) - 1)]
    else:
        names = [worker_model] if worker_model else engine_names([each.get("model", "") for each in overrides])
        files = dict.fromkeys(names, find_engines(REPOSITORY, "llm")["llm"])

    specs: list[EngineSpec] = []
    for (name, file), own in zip(files.items(), overrides, strict=True):
        settings = load_settings(file, own, warn=warn)
        chosen = [*settings.served_model_name, *settings.lora_modules]
        taken = {alias for spec in specs for alias in (*spec.aliases, *spec.settings.lora_modules)}
        if twice := [alias for alias in chosen if alias in taken]:
            raise ConfigError(f"{twice[0]!r} names two models or adapters")
        aliases = [*settings.served_model_name, settings.model, own.get("model") or settings.model, name]
        aliases += [] if specs else ["llm"]
        specs.append(EngineSpec(name, own, settings, [each for each in dict.fromkeys(aliases) if each not in taken]))
    return specs
