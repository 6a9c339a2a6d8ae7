"""transformers' layers on our attention and sampling kernels."""

from functools import partial

from bulkhead.model.batch import Batch
from bulkhead.model.cuda.sampler import Sampler
from bulkhead.model.generic.forward import FlatForward
from bulkhead.model.generic.runner import GenericRunner
from bulkhead.model.runner import Capacity, StepFuture


class KernelRunner(GenericRunner):
    def __init__(self, forward: FlatForward, capacity: Capacity, sampler: Sampler) -> None:
        super().__init__(forward, capacity)
        self._sampler = sampler

    def submit(self, batch: Batch) -> StepFuture:
        return StepFuture.queued(partial(self._sampler.queue, self._forward(batch, self._sampler.feed)))
