"""Multimodal families whose images are not served still take text chats, and answer as transformers does."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Regex, pre_tokenizers

from bulkhead_render import Renderer
from support import SMOL, package_file
from support.models import VOCABULARY, random_model, tiny_config, tiny_model
from support.parity import check_against, mixed_prompts

pytestmark = pytest.mark.slow

TEMPLATES = {"mistral3": "mistral_v3", "gemma4_unified": "gemma4", "gemma3n": "gemma3", "glm4v": "glm4moe"}
MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}


def save_multimodal(family, folder):
    """Returns transformers' model."""
    if family == "gemma3n":  # its tower needs timm, so the checkpoint is laid out as the whole model would save it
        config, decoder = tiny_config(family), tiny_model("gemma3n_text")
        tensors = {
            key.replace("model.", "model.language_model.", 1): each for key, each in decoder.state_dict().items()
        }
        config.save_pretrained(folder)
        save_file(tensors | {"model.vision_tower.stem.weight": torch.ones(2, 2)}, folder / "model.safetensors")
        return decoder
    config = tiny_config(family, **({"rope_parameters": MROPE} if family == "glm4v" else {"head_dim": 32}))
    if family == "mistral3":
        config.tie_word_embeddings = True  # as published, beside a head of its own
    model = random_model(transformers.AutoModelForImageTextToText, config)
    if family == "mistral3":
        model.lm_head.weight = torch.nn.Parameter(torch.randn(VOCABULARY, 64))
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("family", TEMPLATES)
def test_a_text_chat_is_rendered_and_answered(family, tmp_path):
    reference = save_multimodal(family, tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    tokenizer.chat_template = package_file("trl", f"chat_templates/{TEMPLATES[family]}.jinja").read_text()
    tokenizer.save_pretrained(tmp_path)
    messages = [{"role": "user", "content": "Name a colour."}]
    prompt = Renderer.from_pretrained(tmp_path).render({"messages": messages})
    assert prompt.exact and prompt.text == tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False
    )
    check_against(reference, tmp_path, mixed_prompts())


def test_a_llama_shaped_decoder_in_an_unknown_wrapper_is_served(tmp_path):
    reference = random_model(transformers.AutoModelForImageTextToText, tiny_config("llava", head_dim=32))
    reference.save_pretrained(tmp_path)
    check_against(reference, tmp_path, mixed_prompts())


def test_an_early_conversion_of_mistrals_tokenizer_splits_as_mistrals_own(tmp_path):
    """Those took GPT-4's pattern, under which `'The'` begins with the contraction `'T`."""
    tekken = package_file("mistral_common", "data/tekken_240911.json")
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer
    from transformers.integrations.mistral import convert_tekken_tokenizer

    tokenizer = convert_tekken_tokenizer(str(tekken))
    wrong = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s+"
    tokenizer.backend_tokenizer.pre_tokenizer[0] = pre_tokenizers.Split(Regex(wrong), "isolated")
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "tekken.json").unlink(missing_ok=True)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mistral3", "transformers_version": "4.50.0"}))
    ours = Renderer.from_pretrained(tmp_path).tokenizer.encode("'The'", add_special_tokens=False).ids
    assert ours == Tekkenizer.from_file(tekken).encode("'The'", bos=False, eos=False)
