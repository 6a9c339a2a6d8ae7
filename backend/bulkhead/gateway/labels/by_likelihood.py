"""Classifying with a language model: the logprob of each whole label as the answer, less the model's prior for it."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile

import numpy as np

from bulkhead.errors import ContextLengthError, RequestError
from bulkhead.gateway.http.failures import Json
from bulkhead.gateway.labels.calibration import FEWEST_EXAMPLES, Features, evenly, fit_weights, probabilities
from bulkhead.gateway.labels.classifier import Call
from bulkhead.gateway.labels.nearest import WordIndex
from bulkhead.gateway.labels.task import MAX_LABEL_LENGTH, Example, Task, Text
from bulkhead.gateway.routing.dispatch import only
from bulkhead.gateway.routing.router import RoutedPrompt
from bulkhead.gateway.routing.tensors import InputTensors
from bulkhead.protocol.json_text import encoded
from bulkhead.protocol.prompt import TokenPrompt
from bulkhead_render import Renderer

_INSTRUCTIONS = "Classify the user's text."
_ANSWER_START = '{"label": "'
_CONTENT_FREE = ("N/A", "[MASK]", "...")
"""Texts that say nothing, so that the answers to them show the prior (Zhao et al., "Calibrate Before Use", 2021)."""
_USUAL_WEIGHTS = np.array([1.0, -1.0])
"""Of a label's logprob after the text, and of its prior."""
_SPREAD = 0.5
_SHOWN_EXAMPLES = 5
_SHOWN_CHARACTERS = 4000
_MOST_CALIBRATED = 32
_OPEN_SEQUENCES = 128


class LikelihoodClassifier:
    def __init__(self, task: Task, renderer: Renderer) -> None:
        self.is_calibrated = len(task.examples) >= FEWEST_EXAMPLES
        self.warnings: list[str] = []
        if task.has_codes and max(map(len, task.descriptions)) <= MAX_LABEL_LENGTH:
            task = replace(task, labels=list(task.descriptions), descriptions=[""] * len(task.labels))
        self._renderer = renderer
        self._examples = task.examples
        self._index = WordIndex([example.text.text for example in task.examples])
        self._answers = [f'{{"label": {encoded(name).decode()}}}' for name in task.names]
        self._system = _system_message(task)
        self._weights, self._prior = _USUAL_WEIGHTS, np.zeros(len(task.labels))
        self.size = self._index.size + sum(len(each.text.text) + 200 for each in task.examples) + 8 * len(self._system)

        # The tokens of an answer do not depend on the conversation before it, so a short one serves for all.
        short = [{"role": "user", "content": "?"}]
        start, *answers = (self._ids(short, answer) for answer in (_ANSWER_START, *self._answers))
        shared = len(list(takewhile(lambda tokens: len(set(tokens)) == 1, zip(start, *answers, strict=False))))
        self._unshared = len(start) - shared
        """How many tokens at the end of a prompt some label has merged with its own."""
        self._continuations = [ids[shared:] for ids in answers]

    @classmethod
    async def fit(cls, call: Call, task: Task) -> "LikelihoodClassifier":
        if task.embedding_options:
            raise RequestError(f"{next(iter(task.embedding_options))} needs an embedding model")
        self: LikelihoodClassifier = await call.in_thread(partial(cls, task, call.model.renderer))
        empty = await self._logprobs(call, [Text(text, "labels") for text in _CONTENT_FREE], shows_examples=False)
        self._prior = (empty - np.logaddexp.reduce(empty, axis=1, keepdims=True)).mean(0)
        if self.is_calibrated:
            examples = evenly(sorted(task.examples, key=lambda each: each.label), _MOST_CALIBRATED)
            features = await self._features(call, [example.text for example in examples])
            self._weights = fit_weights(features, [example.label for example in examples], _USUAL_WEIGHTS, _SPREAD)
        return self

    async def classify(self, call: Call, texts: Sequence[Text]) -> np.ndarray:
        return probabilities(await self._features(call, texts), self._weights)

    async def _features(self, call: Call, texts: Sequence[Text]) -> Features:
        logprobs = await self._logprobs(call, texts, shows_examples=True)
        return np.stack(np.broadcast_arrays(logprobs, self._prior), axis=2)

    async def _logprobs(self, call: Call, texts: Sequence[Text], shows_examples: bool) -> np.ndarray:
        """[texts, labels]. A few calls are open at once, so that a large request neither idles nor fills the queue."""
        room = min(_OPEN_SEQUENCES, call.model.dispatcher.max_sequences // 2) or _OPEN_SEQUENCES
        labels, logprobs = len(self._continuations), np.zeros((len(texts), len(self._continuations)))
        work = ((row, slice(start, start + room)) for row in range(len(texts)) for start in range(0, labels, room))

        async def work_on() -> None:
            for row, part in work:
                prompt = await call.in_thread(partial(self._prompt, call, texts[row], shows_examples))
                try:
                    logprobs[row, part] = await _score(call, prompt, self._continuations[part])
                except ContextLengthError as error:
                    raise ContextLengthError(
                        f"{error.reason.partition(' (request id')[0]} (at {texts[row].place})"
                    ) from None

        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(max(2, room // labels)):
                    group.create_task(work_on())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return logprobs

    def _prompt(self, call: Call, text: Text, shows_examples: bool) -> RoutedPrompt:
        messages = [{"role": "system", "content": self._system}]
        for example in reversed(self._nearest(text)) if shows_examples else ():
            messages.append({"role": "user", "content": example.text.text})
            messages.append({"role": "assistant", "content": self._answers[example.label]})
        ids = self._ids([*messages, {"role": "user", "content": text.text}], _ANSWER_START)
        salt, user = call.model.salt(call.request, call.cache_salt), call.request.tenant.user
        return RoutedPrompt.of(TokenPrompt(ids[: len(ids) - self._unshared], salt, user=user), exact=True)

    def _nearest(self, text: Text) -> list[Example]:
        """An example that is being classified, for the calibration, is not shown itself."""
        nearest, characters = [], 0
        for number in self._index.nearest(text.text, _SHOWN_EXAMPLES + 1):
            example = self._examples[number]
            if example.text is not text and characters < _SHOWN_CHARACTERS:
                nearest.append(example)
                characters += len(example.text.text)
        return nearest[:_SHOWN_EXAMPLES]

    def _ids(self, messages: list[Json], answer: str) -> list[int]:
        conversation = [*messages, {"role": "assistant", "content": answer}]
        return self._renderer.render({"messages": conversation, "continue_final_message": True}).token_ids


def _system_message(task: Task) -> str:
    labels = ", ".join(task.names)
    if any(task.descriptions) or any("," in name for name in task.names):
        pairs = zip(task.names, task.descriptions, strict=True)
        labels = "".join(f"\n- {name}: {description}" if description else f"\n- {name}" for name, description in pairs)
    return f"{task.instructions or _INSTRUCTIONS}\nAnswer in JSON with the key label, which is one of: {labels}"


async def _score(call: Call, prompt: RoutedPrompt, continuations: list[list[int]]) -> Sequence[float]:
    settings = encoded({"continuations": continuations, "cache_salt": call.cache_salt, "priority": call.priority})
    inputs: InputTensors = {"input_ids": prompt.tokens, "sampling_parameters": settings}
    response = await only(call.model.send(call.request, inputs, prompt, ["cumulative_logprob", "status"]))
    return response.floats("cumulative_logprob")
