"""One request's jobs in the engine. It has several if it is a TensorRT-LLM batch, or has continuations to score."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate

from bulkhead.engine.engine import Engine
from bulkhead.fairness.tenant import Tenant
from bulkhead.protocol.prompt import TokenPrompt, cache_scope, prefix_salt
from bulkhead.protocol.request import Adapter, Request, Update
from bulkhead.server.job import Job
from bulkhead.server.open_request import OpenRequest
from bulkhead.server.request_log import RequestLog
from bulkhead.server.traffic import RequestRecord, Traffic


class Submission:
    """Samples are numbered through all the jobs. The request ends with the last job, or with the first that fails."""

    def __init__(
        self, jobs: Sequence[Job], origin: OpenRequest, engine: Engine, traffic: Traffic, log: RequestLog | None
    ) -> None:
        self._log = log
        self._jobs = jobs
        self._origin = origin
        self._engine = engine
        self._traffic = traffic
        self._requests: list[Request] = []
        self._unfinished = len(jobs)
        self._failed = False

    def submit(self, tenant: Tenant, adapter: Adapter | None) -> None:
        requests = self._requests
        with self._origin.guard():
            self._engine.check_sequence_count(sum(job.params.n for job in self._jobs))
            first_indices = accumulate((job.params.n for job in self._jobs), initial=0)
            for job, first_index in zip(self._jobs, first_indices, strict=False):
                emit = partial(self._emit, RequestRecord(self._traffic, len(job.prompt.token_ids)), first_index)
                request = self._request(job, tenant, adapter, emit)
                self._engine.submit(request)
                requests.append(request)
        if self._failed or len(requests) < len(self._jobs):
            self._cancel(requests)
        else:
            self._origin.on_cancel(lambda: self._cancel(self._requests))

    def _request(self, job: Job, tenant: Tenant, adapter: Adapter | None, emit: Callable[[Update], None]) -> Request:
        rendered, salt = job.prompt, prefix_salt(tenant.key, job.params.cache_salt)
        if guide := rendered.guide:
            # One that follows from the tools alone is the key holder's, as they are.
            is_of_tools = job.chat and not job.chat.guide and guide.sources is None
            guide = replace(guide, scope=salt if is_of_tools else cache_scope(tenant, job.params.cache_salt))
        if adapter:
            salt = prefix_salt(tenant.key, job.params.cache_salt, adapter.digest)
        return Request(
            prompt=TokenPrompt(rendered.token_ids, salt, rendered.images, tenant.user, job.shared_length),
            params=job.params,
            emit=emit,
            guide=guide,
            markers=rendered.markers,
            tenant=tenant,
            reasoning=rendered.reasoning,
            timeline=self._origin.timeline,
            adapter=adapter,
            scored_from=job.scored_from,
        )

    def _cancel(self, requests: Sequence[Request]) -> None:
        for request in requests:
            self._engine.cancel(request)

    def _emit(self, record: RequestRecord, first_index: int, update: Update) -> None:
        if update.error or update.cancelled:
            self._failed = True
            self._cancel(self._requests)
        else:
            record.note(update, time.monotonic() - self._origin.timeline.arrived)
            if update.final:
                self._unfinished -= 1
            if len(self._jobs) > 1:
                outputs = tuple(replace(output, index=first_index + output.index) for output in update.outputs)
                update = replace(update, outputs=outputs, final=not self._unfinished)
        if self._log:
            self._log.note(update)
        if update.final:
            self._requests = []  # each refers back to us, and would keep its prompt until a garbage collection
        self._origin.emit(update)
