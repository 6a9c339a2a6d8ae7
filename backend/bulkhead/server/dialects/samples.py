"""One sample's output, as the text and the reports that every dialect reports."""

from collections.abc import Sequence
from dataclasses import replace

from bulkhead.protocol.answer import REPORTS, AnswerEvent, AnswerReader, Finished
from bulkhead.protocol.grounding import Grounds
from bulkhead.protocol.json_text import encoded
from bulkhead.protocol.request import Output
from bulkhead.protocol.tokens import TokenTable
from bulkhead.server.job import Job
from bulkhead.spans.locator import Locator, sources_of
from bulkhead_render.translation.places import translator_factory
from bulkhead_render.translation.translator import Translator


class SampleReader:
    def __init__(self, translator: Translator | None, answer: AnswerReader | None) -> None:
        self.reports = dict.fromkeys(REPORTS, b"null")
        """As JSON, once the sample has finished."""
        self._translator = translator
        self._answer = answer

    @property
    def reasoning_tokens(self) -> int:
        return self._answer.reasoning_tokens if self._answer else 0

    def read(self, output: Output) -> tuple[Output, Sequence[AnswerEvent]]:
        events = self._answer.read(output) if self._answer else []
        if events and isinstance(events[-1], Finished):
            self.reports |= {name: encoded(report) for name, report in events[-1].reports.items()}
        return replace(output, text=self._translator.feed(output.text)) if self._translator else output, events


def sample_readers(
    job: Job,
    token_table: TokenTable,
    wants_text: bool = True,
    wants_events: bool = False,
    only_content_logprobs: bool = False,
) -> list[SampleReader]:
    new_translator = translator_factory(job.prompt.guide) if wants_text and job.prompt.guide else None
    reads_answer = wants_events or job.reporting.outputs
    grounds = Grounds(job.prompt)
    locate = Locator(sources_of(job.prompt, job.chat), job.params.n).locate if job.reporting.spans else None
    return [
        SampleReader(
            new_translator() if new_translator else None,
            AnswerReader(job.prompt, token_table, job.reporting, grounds, locate, only_content_logprobs)
            if reads_answer
            else None,
        )
        for _ in range(job.params.n)
    ]
