"""What is particular to a model family.

One model type covers many fine-tunes with different habits (SmolLM2, Llama 3 and Hermes are all `llama`), so what a
chat template shows for itself, such as its tool-call format, is read from the template and not fixed here.
"""

from dataclasses import dataclass
from typing import Any

from bulkhead_render.errors import RequestError
from bulkhead_render.request.chat import THINKING_SWITCHES, ChatRequest

THINK = ("<think>", "</think>")


@dataclass(frozen=True)
class Profile:
    name: str
    model_types: tuple[str, ...] = ()
    version: int = 1
    """In the fingerprint: raise it with any change to the ids that this family's requests get."""
    end_tokens: tuple[str, ...] = ()
    """They end a turn, though some checkpoints do not list them as EOS."""
    reasoning: tuple[str, str] | None = None
    """The markers of a family that reasons even where its template does not mention them."""
    efforts: tuple[tuple[str, str], ...] = ()
    """The family's own words for `reasoning_effort`, where they differ from the API's."""
    can_force_calls: bool = True
    text_arguments: bool = False
    built_by_processor: bool = False

    def derived_kwargs(self, request: ChatRequest) -> dict[str, Any]:
        """Template kwargs that follow from API fields. A template is free to ignore them."""
        if (effort := request.reasoning_effort) is None:
            return {}
        switches = dict.fromkeys(THINKING_SWITCHES, effort != "none")
        return {"reasoning_effort": dict(self.efforts).get(effort, effort), **switches}

    def check(self, request: ChatRequest, has_processor: bool) -> None:
        """Refuse what this family cannot be served. An estimate skips this."""
        if self.built_by_processor and not has_processor:
            raise RequestError(
                "this model's own processor builds its prompts, so they can be estimated but not rendered; "
                "to use it for text alone, set the option family"
            )
        if request.tool_choice.forced and not self.can_force_calls:
            raise RequestError(f"tool_choice cannot force a call in the {self.name} family; use auto")


PROFILES = {
    profile.name: profile
    for profile in (
        Profile("default"),
        Profile("llama", ("llama",), end_tokens=("<|eot_id|>", "<|eom_id|>")),
        Profile("llama4", ("llama4", "llama4_text"), end_tokens=("<|eot|>", "<|eom|>")),
        Profile("qwen2", ("qwen2", "qwen2_moe", "qwen2_vl", "qwen2_5_vl"), end_tokens=("<|im_end|>",)),
        Profile(
            "qwen3",
            (
                *("qwen3", "qwen3_moe", "qwen3_next", "qwen3_vl", "qwen3_vl_moe"),
                *("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"),
            ),
            end_tokens=("<|im_end|>",),
            reasoning=THINK,
        ),
        Profile(
            "mistral",
            ("mistral", "mixtral", "ministral", "ministral3", "mistral3", "mistral4"),
            efforts=tuple((effort, "high") for effort in ("minimal", "low", "medium", "xhigh", "max")),
        ),
        Profile(
            "gemma",
            ("gemma", "gemma2", "gemma3", "gemma3_text", "gemma3n", "gemma3n_text"),
            end_tokens=("<end_of_turn>",),
        ),
        Profile(
            "gemma4",
            ("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"),
            end_tokens=("<turn|>", "<|tool_response>"),
        ),
        Profile("glm", ("glm4v", "glm4v_moe"), end_tokens=("<|user|>", "<|observation|>")),
        Profile("phi", ("phi3",), end_tokens=("<|end|>", "<|im_end|>")),
        Profile("gpt_oss", ("gpt_oss",)),
        Profile("kimi_k3", ("kimi_k3",), reasoning=THINK, can_force_calls=False, text_arguments=True),
        Profile("idefics", ("idefics3", "smolvlm"), end_tokens=("<end_of_utterance>",), built_by_processor=True),
        Profile("multimodal", built_by_processor=True),
    )
}


def choose_profile(model_type: str | None, multimodal: bool) -> Profile:
    listed = (profile for profile in PROFILES.values() if model_type in profile.model_types)
    return next(listed, PROFILES["multimodal" if multimodal else "default"])
