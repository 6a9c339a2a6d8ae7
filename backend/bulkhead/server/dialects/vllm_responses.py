"""From the engine's updates to the `llm` model's output tensors. Only those that were asked for are built."""

import json
from collections.abc import Callable, Sequence

import numpy as np

from bulkhead.protocol.request import Output, Update
from bulkhead.protocol.tokens import TokenTable
from bulkhead.server.dialects.chat import Completion
from bulkhead.server.dialects.vllm import Job
from bulkhead.server.tensors import RequestInputs, Tensors, strings

_ON_REQUEST = (
    "finish_reason",
    "cumulative_logprob",
    "logprobs",
    "num_input_tokens",
    "num_output_tokens",
    "num_cached_tokens",
)
"""As in the vLLM backend, each of these also needs its `return_*` input."""


class VllmResponder:
    """Each tensor has one element for each sample. When streaming, text, logprobs and counts are deltas."""

    def __init__(self, job: Job, inputs: RequestInputs, model: str, token_table: TokenTable) -> None:
        self.job = job
        self._token_table = token_table
        self._names = inputs.wanted & {"text_output", *(name for name in _ON_REQUEST if inputs.flag(f"return_{name}"))}
        self._reasons = ["None"] * job.params.n
        self._cumulative = np.zeros(job.params.n, dtype=np.float32)
        self._completion = None
        if job.chat and "chat_response" in inputs.wanted:
            self._completion = Completion(job.chat, job.params.n, job.stream, model, token_table)

    def tensors(self, updates: Sequence[Update]) -> Tensors:
        outputs = merged(updates, self.job.params.n)
        for output in outputs:
            self._reasons[output.index] = output.finish_reason or self._reasons[output.index]
            self._cumulative[output.index] += sum(each.logprob for each in output.logprobs)
        builders: dict[str, Callable[[], np.ndarray]] = {
            "text_output": lambda: strings(*(self.job.echo + output.text for output in outputs)),
            "finish_reason": lambda: strings(*self._reasons),
            "cumulative_logprob": self._cumulative.copy,
            "logprobs": lambda: strings(*map(self._logprobs, outputs)),
            "num_input_tokens": lambda: np.array([len(self.job.token_ids)], dtype=np.uint32),
            "num_output_tokens": lambda: np.array([len(output.token_ids) for output in outputs], dtype=np.uint32),
            "num_cached_tokens": lambda: np.array([updates[-1].cached_tokens], dtype=np.uint32),
        }
        tensors = {name: builders[name]() for name in self._names}
        if self._completion:
            news = [output for output in outputs if output.token_ids or output.finish_reason]
            body = self._completion.body(news, updates[-1].final, updates[-1].cached_tokens)
            tensors["chat_response"] = strings(json.dumps(body, ensure_ascii=False))
        return tensors

    def _logprobs(self, output: Output) -> str:
        """For each token, a map from token id to its details; the chosen token comes first."""
        if self.job.params.logprobs is None or self.job.hides_logprobs:
            return "null"
        positions = []
        for token, own in zip(output.token_ids, output.logprobs, strict=True):
            ranked = {token: (own.logprob, own.rank)}
            ranked |= {other: (logprob, rank) for rank, (other, logprob) in enumerate(own.top, 1) if other != token}
            positions.append(
                {
                    each: {"logprob": logprob, "rank": rank, "decoded_token": self._decoded(each)}
                    for each, (logprob, rank) in ranked.items()
                }
            )
        return json.dumps(positions)

    def _decoded(self, token: int) -> str:
        return self._token_table.pieces[token].decode(errors="replace")


def merged(updates: Sequence[Update], samples: int) -> list[Output]:
    wholes = [Output(index) for index in range(samples)]
    texts: list[list[str]] = [[] for _ in wholes]
    for output in (output for update in updates for output in update.outputs):
        whole = wholes[output.index]
        texts[output.index].append(output.text)
        whole.token_ids += output.token_ids
        whole.logprobs += output.logprobs
        whole.finish_reason, whole.stop_reason = output.finish_reason, output.stop_reason
    for whole, parts in zip(wholes, texts, strict=True):
        whole.text = "".join(parts)
    return wholes
