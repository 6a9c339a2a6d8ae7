"""`best_of`: the engine samples more answers than the request gets."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from bulkhead.protocol.request import Output, Update, merge_outputs
from bulkhead.server.job import Job
from bulkhead.server.open_request import Responder
from bulkhead.server.tensors import Tensors


def with_candidates(job: Job) -> Job:
    """The job as the engine runs it."""
    return replace(job, params=replace(job.params, n=job.params.candidates, logprobs=job.params.logprobs or 0))


class BestOfResponder:
    """It sends nothing until every candidate has ended, and then the best first."""

    def __init__(self, job: Job, responder: Responder) -> None:
        self._job = job
        self._responder = responder
        self._updates: list[Update] = []

    def add(self, updates: Sequence[Update]) -> None:
        self._updates += updates

    def take(self, final: bool) -> Sequence[Tensors]:
        if not final:
            return ()
        candidates = merge_outputs(self._updates)
        scores = next((each.prompt_logprobs for each in candidates if each.prompt_logprobs is not None), None)
        best = sorted(candidates, key=self._merit, reverse=True)[: self._job.params.n]
        outputs = [
            replace(each, index=rank, prompt_logprobs=None if rank else scores) for rank, each in enumerate(best)
        ]
        self._responder.add([replace(self._updates[-1], outputs=outputs)])
        return self._responder.take(final)

    def _merit(self, output: Output) -> tuple[bool, float]:
        """The mean logprob, as in OpenAI's API. A guided answer that was cut is not valid, so it comes last."""
        is_valid = not self._job.prompt.guide or output.finish_reason == "stop"
        return is_valid, fmean([each.logprob for each in output.logprobs] or [0])
