"""How images stand in a prompt, for serving, counting and routing alike."""

import json
import subprocess
import sys
from itertools import pairwise

import pytest

from bulkhead.gateway.routing.router import RoutedPrompt
from bulkhead.protocol.prompt import BLOCK_SIZE, TokenPrompt
from bulkhead_render import ImageError, Renderer, RequestError
from bulkhead_render.request.images import ImageSource
from support import SMOL_VLM
from support.engines import smol_renderer
from support.pictures import asking, blank_png, file_of, image_part, in_base64, noise, parts, plain
from support.vision import processed, processor_of, save_tiny

pytestmark = pytest.mark.slow

RED, BLUE = plain("red"), plain("blue")


@pytest.fixture(scope="module")
def smolvlm():
    return Renderer.from_pretrained(SMOL_VLM)


@pytest.fixture(scope="module", params=["idefics3", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3"])
def renderer(request, tmp_path_factory):
    save_tiny(request.param, folder := tmp_path_factory.mktemp("checkpoint"), weights=False)
    return Renderer.from_pretrained(folder)


def test_a_choice_may_follow_the_space_after_a_header_that_ends_in_a_colon(smolvlm):
    prompt = smolvlm.render(asking(RED, "Which colour?") | {"guided_choice": ["Red", "Blue"]})
    assert prompt.text.endswith("Assistant:") and prompt.guide.leading_space
    assert [delta.text for delta in prompt.parser().feed(" Red", [])] == ["Red"]


@pytest.mark.parametrize("size", [(1, 1), (3, 3), (700, 1900), (3000, 20)], ids=str)
def test_smolvlms_prompt_and_pixels_are_its_processors(smolvlm, size):
    turn = ["Look: ", noise(*size), "What is it?"]
    prompt, expected = smolvlm.render(asking(*turn)), processed(processor_of(SMOL_VLM, "idefics3"), turn)
    assert prompt.token_ids == expected["input_ids"][0].tolist()
    assert (smolvlm.images.tower_inputs(prompt.images[0])["pixel_values"] == expected["pixel_values"].numpy()).all()


def test_low_detail_is_one_tile(smolvlm):
    (image,) = smolvlm.render(asking(noise(900, 300), "What?", detail="low")).images
    assert image.tokens == 64 and smolvlm.images.tower_inputs(image)["pixel_values"].shape == (1, 1, 3, 512, 512)


def test_every_turns_images_keep_their_places(renderer):
    call = {"id": "call_1", "type": "function", "function": {"name": "screenshot", "arguments": "{}"}}
    pictures = [noise(20 + 9 * seed, 30, seed) for seed in range(5)]
    messages = [
        {"role": "system", "content": parts("Alpha", pictures[0])},
        {"role": "user", "content": parts("Beta", pictures[1])},
        {"role": "assistant", "content": "Gamma", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": parts(pictures[2], "Delta")},
        {"role": "assistant", "content": parts(pictures[3], "Epsilon")},
        {"role": "user", "content": parts(pictures[4], "Zeta")},
    ]
    prompt = renderer.render({"messages": messages})
    assert [image.data for image in prompt.images] == list(map(file_of, pictures))
    edges = [0, *(image.runs[0].start for image in prompt.images), None]
    between = [renderer.tokenizer.decode(prompt.token_ids[a:b]) for a, b in pairwise(edges)]
    for word, text in zip(("Alpha", "Beta", "Gamma", "Delta", "Epsilon", "Zeta"), between, strict=True):
        assert word in text
    assert len({prompt.token_ids[image.runs[0].start - 1] for image in prompt.images}) <= 2, "not spelt alike"
    assert renderer.count({"messages": messages}).token_ids == prompt.token_ids


def test_text_cannot_spell_an_image(renderer):
    (image,) = renderer.render(asking(RED, "What?")).images
    spelt = f"{renderer.images.processor.placeholder} {image.text} \ufdd10\ufdd1"
    prompt = renderer.render(asking(RED, spelt))
    assert [each.runs for each in prompt.images] == [image.runs]
    row = prompt.token_ids[image.runs[0].start]
    assert prompt.token_ids.count(row) == image.tokens and row not in renderer.render(asking(spelt)).token_ids


def test_a_schema_is_shown_beside_an_image(renderer):
    schema = {"type": "object", "properties": {"colour": {"type": "string", "description": "The main hue"}}}
    prompt = renderer.render(asking(RED) | {"structured_outputs": {"json": schema, "show_schema": "always"}})
    assert "The main hue" in prompt.text and len(prompt.images) == 1


def test_block_hashes_differ_from_the_image_on(smolvlm):
    red, again, blue = (smolvlm.render(asking("Hi. " * 20, each, "What?", detail="low")) for each in (RED, RED, BLUE))
    assert red.token_ids == blue.token_ids
    hashes = [TokenPrompt(each.token_ids, images=each.images).block_hashes for each in (red, again, blue)]
    shared = red.images[0].runs[0].start // BLOCK_SIZE
    assert hashes[0] == hashes[1] == RoutedPrompt.of(TokenPrompt(red.token_ids, images=red.images), True).hashes
    assert shared and {*hashes[0]} & {*hashes[2]} == {*hashes[0][:shared]}


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ([RED] * 33, "has 33 images; the limit is 32"),
        ([blank_png(8000, 8000)] * 5, r"content\[4\] takes the request's images past 268,435,456 pixels"),
        (["Hi", b"text"], r"messages\[0\].content\[1\] is not a PNG"),
        ([image_part(RED, detail="medium")], "has the detail 'medium'"),
        ([{"type": "input_image", "file_id": "file-1"}], "stored files are not supported"),
        ([{"type": "image_url", "image_url": 5}], "must give its image as a URL or as base64"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_counting_refuses_what_serving_refuses(smolvlm, content, words):
    for action in (smolvlm.render, smolvlm.count):
        with pytest.raises(ImageError, match=words):
            action(asking(*content))


def test_other_media_is_refused(smolvlm):
    with pytest.raises(RequestError, match="'input_audio'; this model takes only text and images"):
        smolvlm.render(asking({"type": "input_audio"}))


def test_a_text_model_refuses_an_image_and_counts_without_it():
    body = asking("Hi", b"no image")
    with pytest.raises(RequestError, match=r"this model takes only text$"):
        smol_renderer().render(body)
    assert smol_renderer().count(body).token_ids == smol_renderer().render(asking("Hi")).token_ids


def test_a_raw_prompt_has_a_placeholder_for_each_image(smolvlm):
    source = ImageSource("image[0]", in_base64(RED))
    text = "<|im_start|>User:<image>What?<end_of_utterance>\nAssistant:"
    assert smolvlm.complete(text, images=[source]).token_ids == smolvlm.render(asking(RED, "What?")).token_ids
    with pytest.raises(ImageError, match="must have <image> once for each image: it has 1, for 2"):
        smolvlm.complete(text, images=[source] * 2)


def test_an_unknown_option_of_the_processor_is_refused():
    with pytest.raises(ValueError, match="mm_processor_kwargs has 'max_pixles'"):
        Renderer.from_pretrained(SMOL_VLM, mm_processor_kwargs={"max_pixles": 9}).render(asking(RED))


def test_rendering_needs_no_torch(tmp_path):
    folders = [tmp_path / family for family in ("idefics3", "qwen3_vl", "gemma3")]
    for folder in folders:
        folder.mkdir()
        save_tiny(folder.name, folder, weights=False)
    script = (
        "import sys; sys.modules['torch'] = None; import bulkhead.gateway.app; from bulkhead_render import Renderer\n"
        "print([Renderer.from_pretrained(folder).count(sys.argv[1]).token_ids for folder in sys.argv[2:]])"
    )
    body = asking(noise(50, 24), "What?")
    run = subprocess.run([sys.executable, "-c", script, json.dumps(body), *folders], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    expected = [processed(processor_of(folder, folder.name), [noise(50, 24), "What?"]) for folder in folders]
    assert json.loads(run.stdout) == [each["input_ids"][0].tolist() for each in expected]
