"""A tiny random checkpoint of each vision-language family, with its real chat template, and transformers' answers."""

import json

import torch
import transformers
from PIL import Image
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from bulkhead_render.families.vision import VISION_FAMILIES
from support import SMOL, SMOL_VLM, package_file
from support.models import generate, random_model, tiny_config

_SIGLIP = {"hidden_size": 48, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
_SIGLIP |= {"image_size": 32, "patch_size": 4}
_QWEN = {"depth": 3, "num_heads": 2, "patch_size": 4}
_QWEN_2_5 = _QWEN | {"hidden_size": 48, "intermediate_size": 40, "out_hidden_size": 64}
_QWEN_3 = _QWEN_2_5 | {"num_position_embeddings": 16}
_QWEN_TOWERS = {
    "qwen2_vl": _QWEN | {"embed_dim": 48, "hidden_size": 64},
    "qwen2_5_vl": _QWEN_2_5 | {"window_size": 16, "fullatt_block_indexes": [1]},
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe"), _QWEN_3 | {"deepstack_visual_indexes": [0, 1]}),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), _QWEN_3),
}
_QWEN_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
_GEMMA_TOKENS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
_TEMPLATES = {"qwen2_vl": "qwen2_5_vl", "qwen3_vl_moe": "qwen3_vl"}
_TEMPLATES |= dict.fromkeys(("qwen3_5", "qwen3_5_moe"), "qwen3_5_nothink")


def save_tiny(family, folder, weights=True):
    """Returns the model, if it has weights."""
    tokenizer, config, pixels, options = {"idefics3": _idefics, "smolvlm": _idefics, "gemma3": _gemma}.get(
        family, _qwen
    )(family)
    template = package_file("trl", f"chat_templates/{_TEMPLATES.get(family, family)}.jinja")
    tokenizer.chat_template = template.read_text()
    tokenizer.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(pixels))
    (folder / "processor_config.json").write_text(json.dumps(options))
    model = random_model(transformers.AutoModelForImageTextToText, config) if weights else None
    (model or config).save_pretrained(folder)
    return model


def processor_of(name, family):
    """transformers' own, without its part for videos."""

    class Processor(getattr(transformers, VISION_FAMILIES[family].processor)):
        get_attributes = classmethod(lambda cls: ["image_processor", "tokenizer"])

    return Processor.from_pretrained(name, image_processor=AutoImageProcessor.from_pretrained(name, backend="pil"))


def processed(processor, content):
    """transformers' inputs for a user's turn of texts and pictures."""
    images = [each for each in content if isinstance(each, Image.Image)]
    parts = [{"type": "text", "text": each} if isinstance(each, str) else {"type": "image"} for each in content]
    text = processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)
    return processor(text=[text], images=[images] if images else None, add_special_tokens=False, return_tensors="pt")


def answer_of(model, inputs, count):
    rest = {name: torch.as_tensor(inputs[name]) for name in inputs.keys() - {"input_ids", "attention_mask"}}
    return generate(model, inputs["input_ids"][0].tolist(), count, **rest)


def _idefics(family):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL_VLM)
    text = tiny_config("llama", vocab_size=len(tokenizer), attention_bias=False, mlp_bias=False).to_dict()
    config = transformers.AutoConfig.for_model(
        family,
        text_config=text,
        vision_config=_SIGLIP,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=0,
    )
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    kind = {"idefics3": "Idefics3", "smolvlm": "SmolVLM"}[family]
    return tokenizer, config, {"image_processor_type": f"{kind}ImageProcessor", **sizes}, {"image_seq_len": 16}


def _gemma(family):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL, extra_special_tokens=_GEMMA_TOKENS)
    tokenizer.add_tokens(["<start_of_turn>", "<end_of_turn>"], special_tokens=True)
    config = transformers.Gemma3Config(
        text_config=tiny_config("gemma3_text", vocab_size=len(tokenizer), sliding_window=12).to_dict(),
        vision_config=_SIGLIP,
        mm_tokens_per_image=16,
        tie_word_embeddings=False,
        **{f"{name}_index": tokenizer.convert_tokens_to_ids(token) for name, token in _GEMMA_TOKENS.items()},
    )
    pixels = {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 32, "width": 32}}
    return tokenizer, config, pixels, {"image_seq_length": 16}


def _qwen(family):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    tokenizer.add_tokens(list(_QWEN_TOKENS.values()), special_tokens=True)
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2], "partial_rotary_factor": 1.0}
    config = transformers.AutoConfig.for_model(
        family,
        text_config=tiny_config(f"{family}_text", vocab_size=len(tokenizer), rope_parameters=rope).to_dict(),
        vision_config=_QWEN_TOWERS[family],
        tie_word_embeddings=False,
        **{name: tokenizer.convert_tokens_to_ids(token) for name, token in _QWEN_TOKENS.items()},
    )
    sizes = {"patch_size": 4, "size": {"shortest_edge": 16 * 16, "longest_edge": 48 * 48}}
    return tokenizer, config, {"image_processor_type": "Qwen2VLImageProcessor", **sizes}, {}
