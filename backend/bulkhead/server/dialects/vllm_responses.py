"""From the engine's updates to the `llm` model's output tensors. Only those that were asked for are built."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from bulkhead.protocol.answer import FORMAT_PARAMETER, REPORTS, AnswerWriter, EventWriter, Usage
from bulkhead.protocol.json_text import JsonArray, check_logprobs_size
from bulkhead.protocol.openai import ChatCompletionWriter
from bulkhead.protocol.ranked_tokens import ranked_positions, ranked_prompt
from bulkhead.protocol.request import Update, merge_outputs
from bulkhead.protocol.timing import Timeline, timing_report, wants_timing
from bulkhead.protocol.tokens import TokenTable
from bulkhead.server.dialects.samples import sample_readers
from bulkhead.server.job import Job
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
        self._timeline = timeline if wants_timing(inputs.parameters) else None
        self._prompt_logprobs = b""
        """Until they are sent."""
        self._system_fingerprint = system_fingerprint
        self._first = True
        self._writer: AnswerWriter | None = None
        as_events = inputs.parameters.get(FORMAT_PARAMETER) == "events"
        if "chat_response" in inputs.wanted and job.chat:
            if as_events:
                self._writer = EventWriter()
            else:
                self._writer = ChatCompletionWriter(job.chat, job.stream, model, system_fingerprint, token_table)
        self._readers = sample_readers(
            job,
            token_table,
            wants_text="text_output" in self._names,
            wants_events=self._writer is not None,
            only_content_logprobs=as_events,
        )
        self._begin_response()

    def add(self, updates: Sequence[Update]) -> None:
        self._cached = updates[-1].cached_tokens
        for raw in merge_outputs(updates):
            if raw.prompt_logprobs is not None:
                self._prompt_logprobs = ranked_prompt(
                    self._token_table, self._job.prompt.token_ids, raw.prompt_logprobs
                )
                self._logprobs_size += len(self._prompt_logprobs)
            output, events = self._readers[index := raw.index].read(raw)
            self._texts[index].append(output.text)
            self._counts[index] += output.generated
            self._generated += output.generated
            self._reasons[index] = output.finish_reason or self._reasons[index]
            if output.logprobs:
                self._cumulative[index] += sum(each.logprob for each in output.logprobs)
            if self._reports_logprobs:
                logprobs = self._job.reporting.trimmed(output).logprobs
                positions = ranked_positions(self._token_table, output.token_ids, logprobs)
                self._logprobs_size += self._logprobs[index].extend(positions)
            if self._writer:
                self._writer.add(index, events)
        check_logprobs_size(self._logprobs_size + (self._writer.size if self._writer else 0))

    def take(self, final: bool) -> list[Tensors]:
        prompt_tokens = len(self._job.prompt.token_ids)
        builders: dict[str, Callable[[], np.ndarray]] = {
            "text_output": lambda: strings(*(self._job.echo + "".join(parts) for parts in self._texts)),
            **{name: partial(self._report, name) for name in REPORTS},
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
            response = self._writer.take(usage)
            if self._prompt_logprobs:
                response = b'%b,"prompt_logprobs":%b}' % (response[:-1], self._prompt_logprobs)
            tensors["chat_response"] = strings(response)
        if self._prompt_logprobs:
            tensors["prompt_logprobs"], self._prompt_logprobs = strings(self._prompt_logprobs), b""
        if self._timeline and (self._first or final):
            counts = prompt_tokens, self._cached, self._generated
            tensors["status"] = strings(timing_report(counts, self._timeline, self._system_fingerprint))
        self._first = False
        self._begin_response()
        return [tensors]

    def _report(self, name: str) -> np.ndarray:
        return strings(*(reader.reports[name] for reader in self._readers))

    def _usage(self) -> Usage:
        reasoned = sum(reader.reasoning_tokens for reader in self._readers)
        return Usage(len(self._job.prompt.token_ids), self._generated, self._cached, reasoned)

    def _begin_response(self) -> None:
        samples = range(self._job.params.n)
        self._texts: list[list[str]] = [[] for _ in samples]
        self._counts = [0 for _ in samples]
        self._logprobs = [JsonArray() for _ in samples]
        self._logprobs_size = 0
