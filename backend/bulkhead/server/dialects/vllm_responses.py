"""From the engine's updates to the `llm` model's output tensors. Only those that were asked for are built."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from bulkhead.protocol.answer import FORMAT_PARAMETER, AnswerWriter, EventWriter, Usage
from bulkhead.protocol.json_text import JsonArray, check_logprobs_size, encoded
from bulkhead.protocol.openai import ChatCompletionWriter
from bulkhead.protocol.request import Output, Update, merge_outputs
from bulkhead.protocol.timing import TIMING_PARAMETER, TOKEN_COUNTS, Timeline
from bulkhead.protocol.tokens import TokenTable
from bulkhead.server.dialects.samples import sample_readers
from bulkhead.server.job import Job
from bulkhead.server.tensors import RequestInputs, Tensors, strings
from bulkhead_render.inputs import as_bool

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

    def __init__(
        self,
        job: Job,
        inputs: RequestInputs,
        model: str,
        token_table: TokenTable,
        timeline: Timeline,
        system_fingerprint: str,
    ) -> None:
        self._job = job
        self._token_table = token_table
        self._names = inputs.wanted & {"text_output", *(name for name in _ON_REQUEST if inputs.flag(f"return_{name}"))}
        self._names |= inputs.wanted & set(job.reporting.outputs)
        self._reports_logprobs = "logprobs" in self._names and job.reporting.logprobs is not None
        self._reasons = ["None"] * job.params.n
        self._cumulative = np.zeros(job.params.n, dtype=np.float32)
        self._generated = self._cached = 0
        timed = as_bool(inputs.parameters.get(TIMING_PARAMETER, False), TIMING_PARAMETER)
        self._timeline = timeline if timed else None
        self._system_fingerprint = system_fingerprint
        self._first = True
        self._writer: AnswerWriter | None = None
        if "chat_response" in inputs.wanted and job.chat:
            as_events = inputs.parameters.get(FORMAT_PARAMETER) == "events"
            self._writer = EventWriter() if as_events else ChatCompletionWriter(job.stream, model, token_table)
        self._readers = sample_readers(job, token_table, "text_output" in self._names, self._writer is not None)
        self._begin_response()

    def add(self, updates: Sequence[Update]) -> None:
        self._cached = updates[-1].cached_tokens
        for raw in merge_outputs(updates):
            output, events = self._readers[index := raw.index].read(raw)
            self._texts[index].append(output.text)
            self._counts[index] += output.generated
            self._generated += output.generated
            self._reasons[index] = output.finish_reason or self._reasons[index]
            if output.logprobs:
                self._cumulative[index] += sum(each.logprob for each in output.logprobs)
            if self._reports_logprobs:
                self._logprobs_size += self._logprobs[index].extend(
                    self._positions(self._job.reporting.trimmed(output))
                )
            if self._writer:
                self._writer.add(index, events)
        check_logprobs_size(self._logprobs_size + (self._writer.size if self._writer else 0))

    def take(self, final: bool) -> list[Tensors]:
        prompt_tokens = len(self._job.prompt.token_ids)
        builders: dict[str, Callable[[], np.ndarray]] = {
            "text_output": lambda: strings(*(self._job.echo + "".join(parts) for parts in self._texts)),
            "confidence": lambda: strings(*(reader.reports["confidence"] for reader in self._readers)),
            "adjusted": lambda: strings(*(reader.reports["adjusted"] for reader in self._readers)),
            "finish_reason": lambda: strings(*self._reasons),
            "cumulative_logprob": self._cumulative.copy,
            "logprobs": lambda: strings(
                *(b"".join(each.pieces()) if self._reports_logprobs else "null" for each in self._logprobs)
            ),
            "num_input_tokens": lambda: np.array([prompt_tokens], dtype=np.uint32),
            "num_output_tokens": lambda: np.array(self._counts, dtype=np.uint32),
            "num_cached_tokens": lambda: np.array([self._cached], dtype=np.uint32),
        }
        tensors = {name: builders[name]() for name in self._names}
        if self._writer:
            usage = self._usage() if final else None
            tensors["chat_response"] = strings(self._writer.take(usage))
        if self._timeline and (self._first or final):
            tokens = dict(zip(TOKEN_COUNTS, (prompt_tokens, self._cached, self._generated), strict=True))
            report = {
                "tokens": tokens,
                "seconds": self._timeline.seconds(),
                "system_fingerprint": self._system_fingerprint,
            }
            tensors["status"] = strings(encoded(report))
        self._first = False
        self._begin_response()
        return [tensors]

    def _usage(self) -> Usage:
        reasoned = sum(reader.reasoning_tokens for reader in self._readers)
        return Usage(len(self._job.prompt.token_ids), self._generated, self._cached, reasoned)

    def _begin_response(self) -> None:
        samples = range(self._job.params.n)
        self._texts: list[list[str]] = [[] for _ in samples]
        self._counts = [0 for _ in samples]
        self._logprobs = [JsonArray() for _ in samples]
        self._logprobs_size = 0

    def _positions(self, output: Output) -> list[bytes]:
        """For each token, a map from token id to its details; the chosen token comes first."""
        positions = []
        for token, own in zip(output.token_ids, output.logprobs, strict=True):
            ranked = [(token, own.logprob, own.rank)]
            ranked += [(other, logprob, rank) for rank, (other, logprob) in enumerate(own.top, 1) if other != token]
            entries = [
                b'"%d":{"logprob":%r,"rank":%d,"decoded_token":%b}' % (*entry, _decoded(self._token_table, entry[0]))
                for entry in ranked
            ]
            positions.append(b"{%b}" % b",".join(entries))
        return positions


@cache
def _decoded(token_table: TokenTable, token: int) -> bytes:
    return encoded(token_table.pieces[token].decode(errors="replace"))
