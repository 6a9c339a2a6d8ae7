"""Driving an engine in the test's own process."""

import threading
from dataclasses import replace
from functools import cache

from bulkhead.config.settings import Settings
from bulkhead.engine.engine import Engine, start_guides
from bulkhead.fairness.tenant import Tenant
from bulkhead.guides.helper.messages import Setup
from bulkhead.model.loading import load_runner
from bulkhead.protocol.prompt import TokenPrompt
from bulkhead.protocol.request import Request
from bulkhead.protocol.sampling_params import SamplingParams
from bulkhead_render import Renderer
from support import SMOL, eventually


@cache
def smol_renderer():
    return Renderer.from_pretrained(SMOL)


def make_engine(model=SMOL, runner=None, draft_runner=None, compiler=Setup.compiler, renderer=None, **options):
    """By default with SmolLM2's tokenizer, whatever the model."""
    settings, renderer = Settings(model=str(model), **{"device": "cpu", **options}), renderer or smol_renderer()
    tokenizer, prepare_image = renderer.tokenizer, renderer.images and renderer.images.tower_inputs
    guides = start_guides(settings, tokenizer, tokenizer.get_vocab_size(), renderer.eos_token_ids, compiler)
    runner = runner or load_runner(settings)
    return Engine(settings, runner, tokenizer, renderer.eos_token_ids, draft_runner, guides, prepare_image)


def token_prompt(prompt):
    """From a user's words, from token ids, or as it is."""
    if isinstance(prompt, TokenPrompt):
        return prompt
    return TokenPrompt(chat_ids(prompt) if isinstance(prompt, str) else prompt)


def chat_ids(text):
    return smol_renderer().render({"messages": [{"role": "user", "content": text}]}).token_ids


class Call:
    """A submitted request, greedy unless told otherwise. Reading its result waits for it."""

    def __init__(self, engine, prompt, guide=None, tenant=(), adapter=None, scored_from=1, **params):
        self.updates = []
        self._final = threading.Event()
        params = SamplingParams.parse({"temperature": 0, **params})
        prompt = replace(token_prompt(prompt), salt=adapter.digest) if adapter else token_prompt(prompt)
        options = {"tenant": Tenant(*tenant), "adapter": adapter, "scored_from": scored_from}
        self.request = Request(prompt, params, self._emit, guide, **options)
        engine.submit(self.request)

    def _emit(self, update):
        self.updates.append(update)
        if update.final:
            self._final.set()

    def wait(self):
        assert self._final.wait(120), "no final update"
        assert [update.final for update in self.updates].count(True) == 1
        return self.updates[-1]

    @property
    def ended(self):
        return self._final.is_set()

    def outputs(self, index=0):
        assert self.wait().error is None, str(self.wait().error)
        return [output for update in self.updates for output in update.outputs if output.index == index]

    def tokens(self, index=0):
        return [token for output in self.outputs(index) for token in output.token_ids]

    @property
    def text(self):
        return "".join(output.text for output in self.outputs())

    @property
    def scores(self):
        assert self.wait().error is None, str(self.wait().error)
        return self.updates[0].outputs[0].prompt_logprobs

    @property
    def reason(self):
        return self.outputs()[-1].finish_reason

    @property
    def error(self):
        return str(self.wait().error)


def assert_nothing_left(engine):
    eventually(
        lambda: not any(getattr(engine.stats(), key) for key in ("blocks_used", "matchers", "waiting", "running"))
    )
