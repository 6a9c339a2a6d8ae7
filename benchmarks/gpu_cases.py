"""The random models that `gpu.py` measures, each as a running engine."""

import math
import string
import sys
from dataclasses import replace
from itertools import chain, count, islice, product
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from bulkhead.config.settings import Settings
from bulkhead.engine.engine import Engine
from bulkhead.model.cuda import runners
from bulkhead.model.cuda.device import Device
from bulkhead.model.heads.eagle import EagleConfig, eagle_class
from bulkhead.model.inspection.support import inspect, trace_architecture
from bulkhead.model.linear import Linear, Role
from bulkhead.protocol.prompt import BLOCK_SIZE

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.matrices import FORMS, random_matrix
from support.models import build_runner

SHAPE_KEYS = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
SHAPES = {"8b": (128256, 4096, 14336, 32, 32), "tiny": (512, 64, 64, 1, 4)}
MIXTURES = {
    "8b": {"hidden_size": 2048, "num_hidden_layers": 24, "num_experts": 128, "moe_intermediate_size": 768},
    "tiny": {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 32},
}
"""The large one is half of Qwen3-30B-A3B's layers."""
EOS, DRAFTED_TOKEN = 0, 300
ACCEPTANCE = 0.7
CONTEXT = 512


class Case(NamedTuple):
    quantization: str | None = None
    stored_form: str | None = None
    """Of a quantised checkpoint, whose embedding and head stay as they are."""
    is_mixture: bool = False
    has_head: bool = False


CASES = {
    "bf16": Case(),
    "gptq": Case(stored_form="GPTQ"),
    "awq": Case(stored_form="AWQ"),
    "fp8": Case(stored_form="FP8"),
    "int4": Case("int4"),
    "int8": Case("int8"),
    "mixture": Case(is_mixture=True),
    "mixture-int4": Case("int4", is_mixture=True),
    "eagle3": Case(has_head=True),
}


def synthetic_tokenizer(size: int) -> Tokenizer:
    """Byte-level: EOS, every byte, some of JSON's punctuation, and then short words with and without a space."""
    space = "\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}"
    words = ("".join(letters) for length in count(1) for letters in product(string.ascii_lowercase, repeat=length))
    pieces = chain(
        ["<eos>", *sorted(pre_tokenizers.ByteLevel.alphabet()), '{"', '":', '",', '"}', space + '"'],
        (piece for word in words for piece in (word, space + word) if len(piece) > 1),
    )
    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(islice(pieces, size))}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<eos>"])
    return tokenizer


def random_model(shape: str, device: Device, is_mixture: bool = False) -> Any:
    sizes = dict(zip(SHAPE_KEYS, SHAPES[shape], strict=True))
    sizes |= {"num_key_value_heads": sizes["num_attention_heads"] // 4, "max_position_embeddings": 8192}
    sizes |= {"head_dim": sizes["hidden_size"] // sizes["num_attention_heads"], "eos_token_id": EOS}
    family, own = ("qwen3_moe", MIXTURES[shape]) if is_mixture else ("llama", {})
    return _instantiated(
        transformers.AutoModelForCausalLM.from_config, transformers.AutoConfig.for_model(family, **sizes | own), device
    )


def _instantiated(make: Any, config: Any, device: Device) -> Any:
    torch.manual_seed(0)
    with device.where:
        return make(config, dtype=torch.bfloat16 if device.is_gpu else torch.float32).eval().requires_grad_(False)


def drafted_biases(vocabulary: int) -> dict[int, float]:
    """A random head is never right. So all its guesses stand for one token, which these make the model choose often."""
    return {DRAFTED_TOKEN: math.log(vocabulary * ACCEPTANCE / (1 - ACCEPTANCE))}


def start(case: Case, model: Any, device: Device, streams: int) -> Engine:
    """It takes the model apart."""
    options = {"max_num_seqs": streams, "kv_cache_tokens": CONTEXT * streams, "max_model_len": CONTEXT}
    options |= {"dtype": str(model.dtype).removeprefix("torch."), "quantization": case.quantization}
    settings = Settings(model="random", **options, **{"proposers": ()} if case.has_head else {})
    config, head = model.config, None
    architecture, layers = inspect("random", config), config.num_hidden_layers
    if case.has_head:
        architecture = replace(architecture, taps=tuple(sorted({0, layers // 2, layers})))
    builder = runners.Builder(settings, architecture, device.where)

    def as_stored(layer: Linear, role: Role) -> Linear:
        with device.where:
            is_kept = role is Role.VOCABULARY
            return layer if is_kept else Linear(random_matrix(tuple(layer.tensor.shape), **FORMS[case.stored_form]))

    if case.stored_form:
        builder.quantiser = as_stored
    runner = build_runner(model, builder)
    if case.has_head:
        head = _eagle_head(settings, config, architecture.taps, runner.capacity, device)
    return Engine(settings, runner, synthetic_tokenizer(config.vocab_size), (EOS,), head)


def _eagle_head(settings: Settings, config: Any, taps: tuple[int, ...], target: Any, device: Device) -> Any:
    guesses, layer = config.vocab_size // 4, config.to_diff_dict() | {"num_hidden_layers": 1}
    options = EagleConfig(
        transformer_layer_config=layer, draft_vocab_size=guesses, eagle_aux_hidden_state_layer_ids=taps
    )
    head_class = eagle_class(options)
    architecture = trace_architecture(head_class, options.layer_config(), None)
    architecture = replace(architecture, taps=(1,), head_tensors=lambda tensors, _: tensors)
    sizes = {"kv_cache_tokens": target.blocks * BLOCK_SIZE, "max_num_batched_tokens": target.batch_tokens}
    builder = runners.Builder(settings.model_copy(update=sizes), architecture, device.where)
    head = build_runner(_instantiated(head_class._from_config, options.layer_config(), device), builder)
    head.capacity = replace(
        head.capacity, vocabulary=target.vocabulary, is_head=True, token_ids=(DRAFTED_TOKEN,) * guesses
    )
    return head
