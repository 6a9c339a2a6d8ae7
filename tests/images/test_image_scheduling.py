"""The vision tower among other requests: its share, its cache and its faults."""

import threading
from contextlib import closing

import pytest

from bulkhead.config.settings import Settings
from bulkhead.engine import admission
from bulkhead.engine.images import ImageEncoder
from bulkhead.errors import BusyError
from bulkhead.model.loading import load_runner
from bulkhead.protocol.prompt import TokenPrompt
from bulkhead_render import Renderer
from bulkhead_render.images import decoding
from support import eventually
from support.engines import Call, assert_nothing_left, make_engine
from support.pictures import asking, noise
from support.vision import save_tiny

pytestmark = pytest.mark.slow

STEP_TOKENS = 48


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_tiny("idefics3", folder := tmp_path_factory.mktemp("checkpoint"))
    return folder


@pytest.fixture(scope="module")
def renderer(folder):
    return Renderer.from_pretrained(folder)


@pytest.fixture(scope="module")
def runner(folder):
    return load_runner(Settings(model=str(folder), device="cpu", max_num_batched_tokens=STEP_TOKENS))


@pytest.fixture
def engine(folder, renderer, runner):
    options = {"renderer": renderer, "compiler": "support.compilers:NoGuides", "image_cache_mb": 1}
    with closing(make_engine(folder, runner, **options)) as engine:
        yield engine
        assert_nothing_left(engine)


@pytest.fixture
def ask(engine, renderer):
    def ask(*content, salt=b"", user="", detail="auto", **options):
        prompt = renderer.render(asking(*content, detail=detail))
        return Call(engine, TokenPrompt(prompt.token_ids, salt, prompt.images, user), **{"max_tokens": 2} | options)

    return ask


def test_an_image_is_encoded_once_for_those_who_share_prefixes(engine, ask):
    picture = noise(40, 40)
    for call in [ask(f"Question {number}: ", picture) for number in range(3)]:
        call.tokens()
    ask("Later: ", picture, n=3).tokens()
    assert engine.stats().encoded_images == 1
    ask("Later: ", picture, salt=b"another key").tokens()
    assert engine.stats().encoded_images == 2
    ask("Later: ", picture, user="another user").tokens()
    assert engine.stats().encoded_images == 3


def test_an_image_is_decoded_anew_in_each_scope(renderer, monkeypatch):
    decode, decoded = decoding.decode, []
    monkeypatch.setattr(decoding, "decode", lambda *arguments: decoded.append(1) or decode(*arguments))
    for scope in (b"ada", b"ada", b"eve"):
        renderer.render(asking(noise(40, 40, 99)), scope)
    assert len(decoded) == 2


def test_invented_users_leave_the_tower_to_another_key_and_to_smaller_images(engine, ask, monkeypatch):
    advance = ImageEncoder.advance

    def only_for_the_others(self, sequence, tokens):
        return None if sequence.tenant.user.startswith("invented") else advance(self, sequence, tokens)

    with monkeypatch.context() as stalled:
        stalled.setattr(ImageEncoder, "advance", only_for_the_others)
        flood = [ask(noise(40, 40, seed), tenant=("greedy", f"invented {seed}")) for seed in range(12)]
        eventually(lambda: engine.stats().running == 12)
        others = [ask(noise(40, 40, 50), tenant=("other",)), ask(noise(9, 9), tenant=("greedy", "real"), detail="low")]
        eventually(lambda: all(call.ended for call in others))
    assert all(call.tokens() for call in flood + others)


def test_the_cache_keeps_to_its_bound(engine, ask):
    for call in [ask(noise(40, 40, seed), max_tokens=1) for seed in range(60)]:
        call.tokens()
    stats = engine.stats()
    assert stats.encoded_images == 60 and 0.9 * 2**20 < stats.image_cache_bytes <= 2**20


def test_a_stream_steps_on_while_the_tower_works_within_its_share(engine, ask, runner, monkeypatch):
    stream, costs = ask("Hi", max_tokens=450, ignore_eos=True, tenant=("key", "reader")), {}
    eventually(lambda: stream.updates)
    encode = runner.tower.encode

    def recorded(inputs, pace):
        def paced(cost):
            pace(cost)
            costs[len(stream.updates)] = costs.get(len(stream.updates), 0) + cost

        return encode(inputs, paced)

    monkeypatch.setattr(runner.tower, "encode", recorded)
    ask(noise(40, 40), noise(40, 40, 1), tenant=("key", "looker")).tokens()
    engine.cancel(stream.request)
    assert len(costs) > 3 and max(costs.values()) < 2 * STEP_TOKENS


def test_a_failure_in_the_tower_fails_only_its_request(ask, runner, monkeypatch):
    encode = runner.tower.encode

    def fail_on_five_tiles(inputs, pace):
        if inputs["pixel_values"].shape[1] == 5:
            raise MemoryError
        return encode(inputs, pace)

    monkeypatch.setattr(runner.tower, "encode", fail_on_five_tiles)
    bad, good = ask(noise(40, 40)), ask(noise(40, 10))
    assert "the vision tower failed on an image of this request (MemoryError)" in bad.error
    assert good.tokens()


def test_a_cancelled_request_ends_its_encoding(engine, ask, monkeypatch):
    begun = threading.Event()
    monkeypatch.setattr(ImageEncoder, "advance", lambda *_: begun.set())
    call = ask(noise(40, 40))
    assert begun.wait(20)
    engine.cancel(call.request)
    eventually(lambda: "image" not in [thread.name for thread in threading.enumerate()])
    assert engine.stats().encoded_images == 0


def test_the_files_that_wait_are_bounded_for_each_key(engine, ask, monkeypatch):
    monkeypatch.setattr(admission, "MAX_IMAGE_BYTES", 12_000)
    with monkeypatch.context() as stalled:
        stalled.setattr(ImageEncoder, "advance", lambda *_: None)
        calls = [ask(noise(40, 40, seed), tenant=("greedy",)) for seed in range(2)]
        with pytest.raises(BusyError, match="MiB of images"):
            ask(noise(40, 40), tenant=("greedy",))
        calls.append(ask(noise(40, 40), tenant=("neighbour",)))
    assert all(call.tokens() for call in calls)
