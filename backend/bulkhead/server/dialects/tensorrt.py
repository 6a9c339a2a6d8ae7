"""The dialect of TensorRT-LLM's `ensemble` and `tensorrt_llm_bls` models, in and out."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bulkhead.errors import RequestError
from bulkhead.protocol.request import Output, Update, merge_outputs
from bulkhead.protocol.sampling_params import (
    MAX_SAMPLES,
    MAX_TOKEN_IDS,
    MAX_WORD_LENGTH,
    SamplingParams,
    check_repeated_settings,
    within,
)
from bulkhead.protocol.tokens import TokenTable
from bulkhead.server.dialects.samples import sample_readers
from bulkhead.server.dialects.vllm import SCHEDULING_KEYS, text_guide
from bulkhead.server.job import Job
from bulkhead.server.tensors import RequestInputs, Tensors, strings
from bulkhead_render import Renderer
from bulkhead_render.inputs import shown

_PARAMETERS = (*SCHEDULING_KEYS, "structured_outputs", "thinking_token_budget", "lora_name")
_SAME_NAMES = ("max_tokens", "temperature", "repetition_penalty", "presence_penalty", "frequency_penalty")
_OLD_NAMES = {"min_tokens": "min_length", "seed": "random_seed"}
_LACKING = {
    "adapters other than by the parameter lora_name are": ("lora_task_id", "lora_weights", "lora_config"),
    "images and video are": ("image_input", "image_bytes_input", "image_url_input", "video_bytes_input"),
    "encoder-decoder models are": ("decoder_text_input",),
    "prompt tuning is": ("prompt_embedding_table", "prompt_vocab_size", "prompt_table_extra_id"),
    "logits as outputs are": ("return_context_logits", "return_generation_logits"),
    "metrics for one request are": ("return_perf_metrics", "return_kv_cache_reuse_stats"),
    "drafts chosen by the request are": ("num_draft_tokens", "use_draft_logits"),
}
"""Refused unless they are all zero, false or empty, which is how clients say that they want none."""


def decode(
    inputs: RequestInputs, renderer: Renderer, token_table: TokenTable, defaults: Mapping[str, Any]
) -> list[Job]:
    """A job for each row of the batch."""
    if unknown := [name for name in inputs.parameters if name not in _PARAMETERS]:
        raise RequestError(f"this model has no input named {shown(unknown[0])}")
    if "text_input" not in inputs.tensors:
        raise RequestError("text_input is missing")
    for what, names in _LACKING.items():
        for name in names:
            if name in inputs.tensors and np.count_nonzero(inputs.tensors[name]):
                raise RequestError(f"{name} was given, but {what} not supported")
    count = len(inputs.tensors["text_input"])
    check_repeated_settings(count, sum(len(str(value)) for value in inputs.parameters.values()))
    rows = [{name: np.split(tensor, count)[row] for name, tensor in inputs.tensors.items()} for row in range(count)]
    jobs = [_decode_row(replace(inputs, tensors=row), renderer, token_table, defaults) for row in rows]
    if len({job.stream for job in jobs}) > 1:
        raise RequestError("stream must be the same for every row of a batch")
    return jobs


def _decode_row(row: RequestInputs, renderer: Renderer, token_table: TokenTable, defaults: Mapping[str, Any]) -> Job:
    if (beams := _value(row, "beam_width")) not in (None, 0, 1):
        raise RequestError(f"beam_width is {beams}, but beam search is not supported")
    guide, options = text_guide(row.parameters, row)
    if "max_tokens" not in row.tensors and "max_tokens" not in defaults and not guide:
        raise RequestError("max_tokens is missing")

    values = {name: _value(row, name) for name in (*_SAME_NAMES, *_OLD_NAMES)}
    if (samples := _value(row, "num_return_sequences")) is not None:
        values["n"] = within(samples, "num_return_sequences", 1, MAX_SAMPLES)
    values |= {"top_k": _value(row, "top_k") or None, "top_p": _value(row, "top_p") or None}
    values |= {"bad_words": row.texts("bad_words"), "logit_bias": _biases(row, token_table)}
    values["logprobs"] = 0 if row.flag("return_log_probs") else None
    try:
        params = SamplingParams.parse(values | dict(row.parameters) | _endings(row, token_table), defaults)
    except RequestError as error:
        first, _, rest = error.reason.partition(" ")
        raise RequestError(f"stop_words {rest}" if first == "stop" else error.reason) from None
    samples_by_default = defaults.keys() & {"temperature", "top_k", "top_p"}
    if not (values["top_k"] or values["top_p"] or samples_by_default):  # TensorRT-LLM is then always greedy
        params = replace(params, temperature=0)

    text, stream = row.text("text_input") or "", row.flag("stream")
    echo = "" if stream or row.flag("exclude_input_in_output") else text
    return Job(renderer.complete(text, guide, options.show_schema), params, options, stream, echo)


def _value(row: RequestInputs, name: str) -> Any:
    names = [each for each in (name, _OLD_NAMES.get(name)) if each in row.tensors]
    values = {row.tensors[each].item(0) for each in names if each}
    if len(values) > 1:
        raise RequestError(f"{name} and its old name {_OLD_NAMES[name]} disagree")
    return next(iter(values), None)


def _endings(row: RequestInputs, token_table: TokenTable) -> dict[str, Any]:
    """As in TensorRT-LLM, a stop word stays in the text, and `end_id` takes the place of the model's own (-1: none)."""
    words = row.texts("stop_words")
    tokens = [token for token, name in token_table.specials.items() if name in words]  # the text never has these
    end = _value(row, "end_id")
    replaces_eos = end is not None and end not in token_table.eos_ids
    if replaces_eos and within(end, "end_id", -1, len(token_table.pieces) - 1) >= 0:
        tokens.append(end)
    return {"stop": words, "include_stop_str_in_output": True, "stop_token_ids": tokens, "ignore_eos": replaces_eos}


def _biases(row: RequestInputs, token_table: TokenTable) -> dict[int, float]:
    """Each token of a word gets the word's weight."""
    words, weights = row.texts("embedding_bias_words"), row.tensors.get("embedding_bias_weights", np.empty(0)).tolist()
    if not any(words):
        return {}
    if len(words) != len(weights):
        raise RequestError(f"embedding_bias_words has {len(words)} entries, but embedding_bias_weights {len(weights)}")
    if len(words) > MAX_TOKEN_IDS or max(map(len, words)) > MAX_WORD_LENGTH:
        raise RequestError(f"embedding_bias_words takes at most {MAX_TOKEN_IDS} words of {MAX_WORD_LENGTH} characters")
    biases: dict[int, float] = {}
    for word, weight in zip(words, weights, strict=True):
        within(weight, "embedding_bias_weights", -100, 100)
        for token in token_table.tokenizer.encode(word, add_special_tokens=False).ids:
            biases[token] = min(max(biases.get(token, 0) + weight, -100), 100)
    return biases


class TensorRTResponder:
    """A response for each sample that has news. A model that is not decoupled gives them as the rows of one."""

    def __init__(self, jobs: Sequence[Job], inputs: RequestInputs, token_table: TokenTable) -> None:
        self._readers = [reader for job in jobs for reader in sample_readers(job, token_table)]
        self._reports = {name for job in jobs for name in job.reporting.outputs}
        self._samples = [(row, index, job) for row, job in enumerate(jobs) for index in range(job.params.n)]
        self._cumulative = [0.0] * len(self._samples)
        self._decoupled = inputs.decoupled
        self._has_logprobs = any(job.reporting.logprobs is not None for job in jobs)
        self._counts = [name for name in ("num_input_tokens", "num_output_tokens") if inputs.flag(f"return_{name}")]
        self._updates: list[Update] = []

    def add(self, updates: Sequence[Update]) -> None:
        self._updates += updates

    def take(self, final: bool) -> list[Tensors]:
        news = [self._readers[output.index].read(output)[0] for output in merge_outputs(self._updates)]
        self._updates = []
        return [self._tensors([output]) for output in news] if self._decoupled else [self._tensors(news)]

    def _tensors(self, outputs: Sequence[Output]) -> Tensors:
        rows, indices, jobs = zip(*(self._samples[output.index] for output in outputs), strict=True)
        columns = {
            "batch_index": rows,
            "sequence_index": indices,
            "num_input_tokens": [len(job.prompt.token_ids) for job in jobs],
            "num_output_tokens": [output.generated for output in outputs],
        }
        names = ("batch_index", "sequence_index", *self._counts)
        tensors = {name: np.array(columns[name], dtype=np.int32).reshape(-1, 1) for name in names}
        tensors["text_output"] = strings(*(job.echo + output.text for job, output in zip(jobs, outputs, strict=True)))
        tensors["finish_reason"] = strings(*(output.finish_reason or "None" for output in outputs))
        for name in self._reports:
            tensors[name] = strings(*(self._readers[output.index].reports[name] for output in outputs))
        if self._has_logprobs:
            longest = max(len(output.logprobs) for output in outputs)
            logprobs = tensors["output_log_probs"] = np.zeros((len(outputs), 1, longest), dtype=np.float32)
            for (beam,), output in zip(logprobs, outputs, strict=True):
                beam[: len(output.logprobs)] = [each.logprob for each in output.logprobs]
                self._cumulative[output.index] += beam.sum()
            sums = [[self._cumulative[output.index]] for output in outputs]
            tensors["cum_log_probs"] = np.array(sums, dtype=np.float32)
        return tensors
