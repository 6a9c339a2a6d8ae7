"""Checkpoints with real vocabularies, from their makers' wheels, and a template of the family."""

import json
import shutil
from dataclasses import replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from tokenizers import AddedToken, Tokenizer
from transformers.convert_slow_tokenizer import TikTokenConverter

from bulkhead.guides.compiler import Compiler
from bulkhead.guides.vocabulary import Vocabulary
from bulkhead_render.checkpoint import load_checkpoint
from render.material import MISTRAL_LIST, checkpoint, trl_template
from support import package_file

_QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@cache
def real_checkpoint(name):
    if name == "qwen":
        special = ["<|im_end|>", "<|im_start|>"]
        converter = TikTokenConverter(
            str(package_file("dashscope", "resources/qwen.tiktoken")), _QWEN_SPLIT, extra_special_tokens=special
        )
        return _converted(converter, "qwen3", ["<think>", "</think>", "<tool_call>", "</tool_call>"])
    if name == "llama3":
        special = ["<|eot_id|>", "<|eom_id|>", "<|start_header_id|>", "<|end_header_id|>", "<|python_tag|>"]
        path = package_file("llama_models", "llama3/tokenizer.model")
        return _converted(TikTokenConverter(str(path), extra_special_tokens=special), "llama3_1", [])
    if name == "tekken":
        return _mistral("tekken_240911.json", "tekken.json")
    return _mistral("mistral_instruct_tokenizer_240323.model.v3", "tokenizer.model")


@cache
def compiler_of(name):
    model = real_checkpoint(name)
    size = Tokenizer.from_str(model.tokenizer_json).get_vocab_size()
    return Compiler(Vocabulary(model.tokenizer_json, size, tuple(model.eos_ids)))


def _converted(converter, template, added):
    tokenizer = converter.converted()
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in added])
    eos = converter.extra_special_tokens[0]
    fields = {"eos_ids": [tokenizer.token_to_id(eos)], "special_tokens": {"bos_token": "", "eos_token": eos}}
    return checkpoint(trl_template(template), tokenizer_json=tokenizer.to_str(), **fields)


def _mistral(source, filename):
    """Loaded from a folder, as a model would be."""
    with TemporaryDirectory() as folder:
        shutil.copy(package_file("mistral_common", f"data/{source}"), Path(folder, filename))
        Path(folder, "config.json").write_text(json.dumps({"model_type": "mistral", "eos_token_id": 2}))
        return replace(load_checkpoint(folder, None), templates={"default": MISTRAL_LIST.replace("] [{%", "][{%")})
