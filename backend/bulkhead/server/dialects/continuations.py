"""Scoring several continuations of one prompt. Each is a job of its own, and the prefix cache shares the prompt."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bulkhead.errors import RequestError
from bulkhead.protocol.request import Update
from bulkhead.protocol.timing import Timeline, timing_report, wants_timing
from bulkhead.server.job import Job
from bulkhead.server.tensors import RequestInputs, Tensors, strings
from bulkhead_render.inputs import as_list, shown

MAX_CONTINUATIONS = 1024
MAX_TOKENS = 1 << 22
"""The prompt counts once for each continuation, since each has a copy of its ids."""


def read_continuations(value: Any) -> list[list[int]]:
    continuations = as_list(value, "continuations", MAX_CONTINUATIONS)
    for index, ids in enumerate(continuations):
        if not isinstance(ids, list) or {*map(type, ids)} != {int}:
            raise RequestError(f"continuations[{index}] must be a list of one or more token ids, not {shown(ids)}")
    return continuations


def jobs_of(job: Job, outputs: Collection[str]) -> list[Job]:
    prompt = job.prompt.token_ids
    if "cumulative_logprob" not in outputs:
        raise RequestError("continuations needs the output cumulative_logprob")
    if not prompt:
        raise RequestError("the prompt is empty")
    if (tokens := sum(len(prompt) + len(ids) for ids in job.continuations)) > MAX_TOKENS:
        raise RequestError(f"the continuations have {tokens} tokens with their prompt; the limit is {MAX_TOKENS}")
    scoring = replace(job.params, n=1, max_tokens=0, min_tokens=0, prompt_logprobs=0)
    shared = replace(job, params=scoring, stream=False, scored_from=len(prompt))
    return [replace(shared, prompt=replace(job.prompt, token_ids=prompt + ids)) for ids in job.continuations]


class ScoreResponder:
    def __init__(self, job: Job, inputs: RequestInputs, timeline: Timeline, system_fingerprint: str) -> None:
        self._scores = np.zeros(len(job.continuations), np.float32)
        self._tokens = len(job.prompt.token_ids) + sum(map(len, job.continuations))
        self._cached = len(job.prompt.token_ids)
        self._timeline = timeline if wants_timing(inputs.parameters) else None
        self._system_fingerprint = system_fingerprint

    def add(self, updates: Sequence[Update]) -> None:
        for update in updates:
            self._cached = min(self._cached, update.cached_tokens)
            for output in update.outputs:
                self._scores[output.index] = sum(each.logprob for each in output.prompt_logprobs or ())

    def take(self, final: bool) -> list[Tensors]:
        tensors: Tensors = {"cumulative_logprob": self._scores}
        if self._timeline:
            counts = self._tokens, self._cached, 0
            tensors["status"] = strings(timing_report(counts, self._timeline, self._system_fingerprint))
        return [tensors]
