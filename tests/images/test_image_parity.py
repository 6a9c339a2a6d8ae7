"""In float32, answers about images are transformers' own, however the work is cut up."""

import pytest
import torch
import transformers

from bulkhead.protocol.prompt import TokenPrompt
from bulkhead_render import Renderer
from bulkhead_render.families.vision import VISION_FAMILIES
from support import SMOL_VLM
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


def test_smolvlm():
    reference = transformers.AutoModelForImageTextToText.from_pretrained(SMOL_VLM, dtype=torch.float32)
    turns = [[plain(colour), "Describe the picture."] for colour in ("red", "blue")]
    check(reference, SMOL_VLM, "idefics3", turns, {"do_image_splitting": False}, max_num_batched_tokens=40)
