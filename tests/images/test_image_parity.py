"""In float32, answers about images are transformers' own, however the work is cut up."""

from contextlib import closing
from unittest import mock

import pytest
import torch
import transformers

from bulkhead.config.settings import Settings
from bulkhead.model.loading import load_draft_runner, load_runner, load_whole
from bulkhead.protocol.prompt import TokenPrompt
from bulkhead_render import Renderer
from bulkhead_render.families.vision import VISION_FAMILIES
from support import SMOL_VLM
from support.engines import Call, make_engine
from support.heads import add_mtp_layer
from support.parity import NEW_TOKENS, check_against
from support.pictures import asking, noise, plain
from support.vision import answer_of, processed, processor_of, save_tiny

pytestmark = pytest.mark.slow

WIDE, OTHER, TALL = noise(50, 24), noise(50, 24, seed=1), noise(17, 40, seed=2)
TURNS = [
    [WIDE, "What is this?"],
    [OTHER, "What is this?"],
    ["Compare ", TALL, " with ", WIDE, OTHER],
    [WIDE, "And its colour?"],
    ["No picture."],
]


def check(reference, model, family, turns, mm_processor_kwargs=None, **options):
    renderer = Renderer.from_pretrained(model, mm_processor_kwargs=mm_processor_kwargs or {})
    processor = processor_of(model, family)
    vars(processor.image_processor).update(mm_processor_kwargs or {})
    inputs = [processed(processor, turn) for turn in turns]
    rendered = [renderer.render(asking(*turn)) for turn in turns]
    assert [prompt.token_ids for prompt in rendered] == [each["input_ids"][0].tolist() for each in inputs]
    expected = [answer_of(reference, each, NEW_TOKENS) for each in inputs]
    assert expected[0] != expected[1], "the model ignores the picture"
    prompts = [TokenPrompt(prompt.token_ids, images=prompt.images) for prompt in rendered]
    room = max(len(prompt.token_ids) for prompt in prompts) + 80
    check_against(None, model, prompts, expected=expected, renderer=renderer, kv_cache_tokens=room, **options)


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_a_family_on_the_kernels(family, tmp_path):
    check(save_tiny(family, tmp_path), tmp_path, family, TURNS)


@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl", "gemma3"])
def test_a_family_on_pytorchs_operators_and_with_no_cache_of_images(family, tmp_path):
    check(save_tiny(family, tmp_path), tmp_path, family, TURNS, kernels="torch", image_cache_mb=0)


def test_a_model_with_images_drafts_with_its_mtp_layer(tmp_path, caplog):
    reference = save_tiny("qwen3_5", tmp_path)
    add_mtp_layer(tmp_path, "mtp")
    settings = Settings(model=str(tmp_path), device="cpu", dtype="float32", draft_method="mtp")
    runner = load_runner(settings, architecture=(whole := load_whole(settings)))
    head, renderer = load_draft_runner(settings, whole, runner.capacity), settings.renderer()
    with closing(make_engine(runner=runner, draft_runner=head, renderer=renderer, proposers=())) as engine:
        prompt, forward = renderer.render(asking(*TURNS[0])), mock.Mock(side_effect=head.forward)
        head.forward = forward
        tokens = Call(
            engine, TokenPrompt(prompt.token_ids, images=prompt.images), max_tokens=8, ignore_eos=True
        ).tokens()
    assert tokens == answer_of(reference, processed(processor_of(tmp_path, "qwen3_5"), TURNS[0]), 8)
    assert forward.call_count >= 4 and "failed" not in caplog.text


def test_smolvlm():
    reference = transformers.AutoModelForImageTextToText.from_pretrained(SMOL_VLM, dtype=torch.float32)
    turns = [[plain(colour), "Describe the picture."] for colour in ("red", "blue")]
    check(reference, SMOL_VLM, "idefics3", turns, {"do_image_splitting": False}, max_num_batched_tokens=40)
