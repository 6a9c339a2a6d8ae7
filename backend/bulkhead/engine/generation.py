"""One of a request's `n` answers, as the parts that the engine's modules each look after."""

from dataclasses import dataclass

from bulkhead.engine.answer import Answer
from bulkhead.engine.rules import AnswerRules
from bulkhead.engine.scores import PromptScores
from bulkhead.engine.sequence import Sequence
from bulkhead.errors import RequestError
from bulkhead.guides.pool.handles import MatcherHandle, guide_key
from bulkhead.model.batch import Ints
from bulkhead.model.runner import Tower
from bulkhead.protocol.prompt import TokenPrompt
from bulkhead.protocol.request import Request
from bulkhead.speculation.chain import Lookups


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Generation:
    request: Request
    index: int
    sequence: Sequence
    """The scheduler's part."""
    answer: Answer
    """The output, to which `Outputs` appends."""
    matcher: MatcherHandle | None
    """The guide pool's part."""
    lookups: Lookups | None
    """The drafter's part. A guided answer's is in its helper."""


def new_generations(rules: AnswerRules, tower: Tower | None) -> list[Generation]:
    """It is called off the engine's thread, and so does all the work that grows with the prompt."""
    request, params = rules.request, rules.params
    prompt, guide = request.prompt, request.guide
    prompt.precompute()
    positions = _image_positions(prompt, tower) if prompt.images else None
    lookups = None if guide or not rules.max_tokens else Lookups(rules.token_table, prompt.token_ids)
    key = guide_key(guide) if guide else b""
    turn = id(request) if params.n > 1 else 0
    scores = None
    if params.prompt_logprobs is not None:
        scores = PromptScores(request.scored_from, len(prompt.token_ids), params.prompt_logprobs)
    generations: list[Generation] = []
    for index in range(params.n):
        sequence = Sequence(
            prompt,
            rules.max_tokens,
            request.tenant,
            params.priority,
            request_n=params.n,
            sampling_cost=0 if params.logprobs is None else 1,
            prompt_positions=positions,
            parent=generations[0].sequence if generations else None,
            timeline=request.timeline,
            adapter=request.adapter,
            scores=None if generations else scores,
        )
        matcher = None
        if guide:
            has_bans = bool(params.bad_words)
            matcher = MatcherHandle(guide, key, prompt.token_ids, rules.max_tokens, has_bans, request.tenant, turn)
            matcher.favoured = [token for token, bias in params.logit_bias.items() if bias > 0]
        own_lookups = lookups.copy() if lookups else None
        generations.append(Generation(request, index, sequence, Answer(rules, index), matcher, own_lookups))
    return generations


def _image_positions(prompt: TokenPrompt, tower: Tower | None) -> Ints | None:
    if not tower:
        raise RequestError("this model takes only text")
    if prompt.images[-1].runs[-1].stop == len(prompt.token_ids):
        raise RequestError("the prompt must go on after its last image")
    try:
        return tower.positions(prompt)
    except ValueError as error:
        raise RequestError(str(error)) from None
