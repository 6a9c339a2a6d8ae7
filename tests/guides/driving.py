"""Drives compiled guides as the engine does, through their masks."""

import json
import random
from functools import cache
from typing import NamedTuple

import numpy as np

from bulkhead.engine.answer import Answer
from bulkhead.engine.rules import AnswerRules
from bulkhead.guides.compiler import Compiler
from bulkhead.guides.helper import check_command
from bulkhead.guides.helper.answer import GuidedAnswer
from bulkhead.guides.helper.layout import LayoutHabits
from bulkhead.guides.helper.messages import Progress, Start
from bulkhead.guides.matcher import has
from bulkhead.guides.tokens import unpack
from bulkhead.guides.vocabulary import load_vocabulary
from bulkhead.protocol.prompt import TokenPrompt
from bulkhead.protocol.request import Request, Update, merge_outputs
from bulkhead.protocol.sampling_params import SamplingParams
from bulkhead.speculation.policy import DraftPolicy
from bulkhead_render.guide import Guide
from support import SMOL

MODEL = SMOL


@cache
def default_compiler():
    return Compiler(load_vocabulary(MODEL))


def judge(compiled, text, every_mask=False):
    return check_command.verdict(default_compiler().tokens, compiled, text, every_mask)


def schema_guide(schema, **options):
    return Guide("json_schema", json.dumps(schema), **options)


def build(guide, compiler=None):
    compiler = compiler or default_compiler()
    return compiler.compile(compiler.prepare(guide))


def verdict(compiled, text):
    return judge(compiled, text, every_mask=True).word


def mask_of(matcher, compiler=None):
    mask = np.full_like((compiler or default_compiler()).tokens.ordinary_mask, -1)
    matcher.fill_mask(mask)
    return mask


def is_parsed(compiled):
    """Whether our parser may refuse what the masks allow."""
    return compiled._plan.needs_parser


def follows(compiled, tokens, compiler=None):
    """Whether the masks allow these tokens and then the end. On the way, `accept` must agree with each mask."""
    matcher = compiled.matcher()
    for token in tokens:
        allowed = has(mask_of(matcher, compiler), token)
        accepted = matcher.accept(token)
        assert accepted == allowed or (allowed and is_parsed(compiled))
        if not accepted:
            return False
    return has(mask_of(matcher, compiler), (compiler or default_compiler()).tokens.eos_ids[0])


@cache
def _weights(compiler):
    """Uniform choice would never close a string, so short tokens and punctuation weigh more."""
    pieces = compiler.tokens.pieces
    return np.array([3000 if piece in (b'"', b"}", b"]") else 60 if len(piece) == 1 else 0.1 for piece in pieces])


def walk(compiled, seed, steps=120, compiler=None):
    """A seeded random answer's tokens, or None if it does not end in time. Fails at a dead end or a wrong mask."""
    compiler = compiler or default_compiler()
    rng, tokens, matcher = random.Random(seed), [], compiled.matcher()
    eos = compiler.tokens.eos_ids[0]
    for _ in range(steps):
        mask = mask_of(matcher, compiler)
        allowed = np.flatnonzero(unpack(mask & ~compiler.tokens.eos_mask))
        if has(mask, eos) and (not len(allowed) or rng.random() < 0.3):
            return tokens
        assert len(allowed), f"dead end after {compiler.tokens.join(tokens)}"
        stranger = rng.randrange(compiler.tokens.size)
        if stranger not in compiler.tokens.eos_ids and not is_parsed(compiled):
            assert matcher.accept(stranger) == has(mask, stranger)
            if has(mask, stranger):
                matcher.rollback(1)
        token = int(rng.choices(allowed, cum_weights=np.cumsum(_weights(compiler)[allowed]))[0])
        forced, piece = matcher.forced_text().encode(), compiler.tokens.pieces[token]
        assert piece.startswith(forced) or forced.startswith(piece)
        if matcher.accept(token):
            tokens.append(token)
        else:
            assert is_parsed(compiled)
    return None


class Generated(NamedTuple):
    text: str
    reason: str
    tokens: int
    """That the model wrote."""
    steps: int
    chunks: list[str]
    """As a stream gets them."""
    adjusted: dict[str, tuple[str, str]]
    context: str


def generate(guide, choose, max_tokens=300, compiler=None, habits=None, moves=False):
    """Drives a helper's answer as the engine does. `choose` gets the model's text and the allowed ids, and gives one.

    If it `moves`, the answer is rebuilt before each step, as in another helper.
    """
    compiler = compiler or default_compiler()
    table, plan, policy = compiler.tokens, compiler.prepare(guide.shared()), DraftPolicy(["forced"], 16, 32)
    compiled, masks = compiler.compile(plan), np.zeros((17, len(table.ordinary_mask)), np.int32)
    progress, habits = Progress(), habits or LayoutHabits()
    start = Start(
        b"",
        plan,
        table.encode(" ".join(guide.sources or ())),
        max_tokens,
        False,
        guide.must_close,
        guide.prefill,
        guide.sources,
        guide.locale,
        progress,
    )
    request = Request(TokenPrompt([0]), SamplingParams(max_tokens=max_tokens), print, guide, guide.markers)
    answer, guided = Answer(AnswerRules(request, table, 100_000), 0), None
    context, chosen, updates = [], [], []
    for step in range(20 * max_tokens):
        if moves or not guided:
            guided = GuidedAnswer(table, compiled, start, masks, habits)
        reply = guided.advance(chosen, policy.budget(0, 1, max_tokens - len(context)))
        progress.tokens += chosen
        progress.follow(reply)
        if reply.edit:
            context[len(context) - reply.edit.retracted :] = reply.edit.inserted
        answer.confirm(reply, len(context))
        assert len(context) <= max_tokens
        if is_over := reply.complete or len(context) == max_tokens:
            answer.finish("stop")
        updates += [Update([output])] if (output := answer.take_output()) else []
        if is_over:
            [whole] = merge_outputs(updates)
            assert whole.generated == len(context) and min(update.outputs[0].generated for update in updates) >= 0
            written = [token for token in context if token not in table.eos_ids]
            return Generated(
                whole.text,
                "cut" if not reply.complete else "closed" if answer.was_closed else "stop",
                len(written),
                step,
                [update.outputs[0].text for update in updates],
                {each.pointer: (each.written, each.action) for each in whole.adjustments},
                table.join(written).decode(errors="replace"),
            )
        chosen = []
        for row, drafted in enumerate([*reply.draft.tokens[: reply.draft.length], None]):
            chosen.append(int(choose(table.join(context), np.flatnonzero(unpack(masks[row])))))
            context.append(chosen[-1])
            if not answer.append(chosen[-1], len(context), None, may_end=False) or chosen[-1] != drafted:
                break
    raise AssertionError(f"no progress after {table.join(context)}")


def at_random(seed, compiler=None):
    rng, compiler = np.random.default_rng(seed), compiler or default_compiler()
    weights = _weights(compiler).copy()
    weights[list(compiler.tokens.eos_ids)] = 3000

    def choose(text, allowed):
        totals = np.cumsum(weights[allowed])
        return allowed[totals.searchsorted(rng.random() * totals[-1])]

    return choose


def wanting(wanted, otherwise=0, compiler=None):
    """A model that writes `wanted` in the tokenizer's own tokens for as long as it may, and then chooses at random."""
    table, fallback = (compiler or default_compiler()).tokens, at_random(otherwise, compiler)

    def choose(text, allowed):
        rest = wanted.encode().removeprefix(text)
        if not wanted.encode().startswith(text):
            return fallback(text, allowed)
        whole = table.encode(wanted)
        own = (whole[index] for index in range(len(whole)) if table.join(whole[:index]) == text)
        options = [*own, *table.split(rest)[:1], *table.split(rest[:1])] if rest else table.eos_ids
        return next((token for token in options if token in allowed), None) or fallback(text, allowed)

    return choose
