"""Quantised checkpoints, each written and expanded by its own library, and quantising at load."""

import importlib.util
import sys
from pathlib import Path

import pytest
import torch
from compressed_tensors.compressors.base import compress_module, decompress_module
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, initialize_module_for_quantization
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from bulkhead.config.settings import Settings
from bulkhead.errors import ConfigError
from bulkhead.model.batch import Batch, Span
from bulkhead.model.inspection.support import inspect
from bulkhead.model.linear import Linear, Role
from bulkhead.model.loading import check_models, load_runner
from bulkhead.model.quantisation.formats import fp8_scales, take_matrices
from bulkhead.model.quantisation.quantiser import Quantiser
from support.models import VOCABULARY, tiny_config, tiny_model
from support.parity import check_against, mixed_prompts
from support.ranks import ThreadedRunner
from support.rows import rows_for
from support.vision import save_tiny


def module_of(package, path):
    """Without its package, whose imports need a GPU's libraries."""
    file = Path(sys.prefix, "references", package, path)
    spec = importlib.util.spec_from_file_location(file.stem, file)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def words(*shape):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int64).int()


def packed(fields, bits=4):
    """The lowest field first."""
    shifts = torch.arange(0, 32, bits)
    return (fields.long().unflatten(-1, (-1, len(shifts))) << shifts).sum(-1).int()


def scales(*shape, bits=4):
    return ((torch.rand(shape) + 0.5) / 2 ** (bits + 1)).half()


# Each takes a matrix's shape, and gives the config, the tensors, and the library's own values for them.
def gptq(rows, depth, bits=4, group=32, shuffled=False):
    layer = module_of("auto_gptq", "nn_modules/qlinear/qlinear_cuda.py").QuantLinear(bits, group, depth, rows, False)
    layer.qweight = words(*layer.qweight.shape)
    fields = words(*layer.qzeros.shape)[..., None] >> torch.arange(0, 32, bits) & 2**bits - 1
    layer.qzeros = packed(fields.flatten(1).clamp(max=2**bits - 2), bits)  # all ones would be a zero point of 0
    layer.scales = scales(*layer.scales.shape, bits=bits).float()
    if shuffled:
        layer.g_idx = layer.g_idx[torch.randperm(depth, generator=torch.Generator().manual_seed(depth + rows))]
    return {"quant_method": "gptq", "bits": bits, "group_size": group}, layer.state_dict(), layer(torch.eye(depth)).T


def awq(rows, depth):
    tensors = {
        "qweight": words(depth, rows // 8),
        "qzeros": words(depth // 32, rows // 8),
        "scales": scales(depth // 32, rows),
    }
    expand = module_of("awq", "utils/packing_utils.py").dequantize_gemm
    values = expand(tensors["qweight"], tensors["qzeros"], tensors["scales"].float(), 4, 32).T
    return {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}, tensors, values


def fp8(rows, depth):
    tensors = {"weight": (torch.randn(rows, depth) * 9).to(torch.float8_e4m3fn)}
    tensors["weight_scale_inv"] = scales(rows // 16, depth // 32).float() / 2
    values = Fp8Dequantize(None)._dequantize_one(*tensors.values(), torch.float32)
    return {"quant_method": "fp8", "weight_block_size": [16, 32]}, tensors, values


def compressed(rows, depth, form="pack-quantized", **weights):
    layer, scheme = torch.nn.Linear(depth, rows, False), QuantizationScheme(targets=["Linear"], weights=weights)
    initialize_module_for_quantization(layer, scheme)
    layer.weight.data.normal_(0, 0.15)
    layer.weight_scale.data = scales(*layer.weight_scale.shape, bits=weights["num_bits"]).float()
    if not scheme.weights.symmetric:
        layer.weight_zero_point.data.random_(-3, 4)
    compress_module(layer, form)
    tensors = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
    decompress_module(layer)
    groups = {"group_0": {"weights": QuantizationArgs(**weights).model_dump(mode="json")}}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": groups}, tensors, layer.weight.data


GROUPED = {"strategy": "group", "group_size": 32}
SCHEMES = {
    "gptq": (gptq, {}),
    "gptq, 8 bits in one group": (gptq, {"bits": 8, "group": -1}),
    "gptq, activation order": (gptq, {"shuffled": True}),
    "awq": (awq, {}),
    "fp8": (fp8, {}),
    "W4A16": (compressed, {"num_bits": 4, **GROUPED}),
    "W4A16, asymmetric": (compressed, {"num_bits": 4, "symmetric": False, **GROUPED}),
    "W8A16": (compressed, {"num_bits": 8, "strategy": "channel"}),
    "W8A8": (compressed, {"form": "int-quantized", "num_bits": 8, "strategy": "channel"}),
    "W8, asymmetric": (compressed, {"form": "int-quantized", "num_bits": 8, "strategy": "tensor", "symmetric": False}),
    "FP8 by channel": (compressed, {"form": "float-quantized", "type": "float", "num_bits": 8, "strategy": "channel"}),
    "FP8 by tensor": (compressed, {"form": "float-quantized", "type": "float", "num_bits": 8, "strategy": "tensor"}),
}


def stored(folder, config, tensors):
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "one.safetensors")
    file = safe_open(folder / "one.safetensors", framework="pt")
    (matrix,) = take_matrices(config, slices := {key: file.get_slice(key) for key in tensors})
    assert not slices
    return matrix.read()


@pytest.mark.parametrize("name", SCHEMES)
def test_a_matrix_has_its_librarys_values_and_stays_packed(name, tmp_path):
    torch.manual_seed(0)
    make, options = SCHEMES[name]
    config, tensors, values = make(64, 128, **options)
    matrix = stored(tmp_path, config, {f"layer.{key}": tensor for key, tensor in tensors.items()})
    assert matrix.codes.numel() * 8 == values.numel() * (4 if options.get("num_bits", config.get("bits")) == 4 else 8)
    torch.testing.assert_close(matrix.dense(), values)


def gptq_with_zeros(folder, qzeros, bits=4, **config):
    """What we read, with the codes and the scales that were stored."""
    codes, scale = torch.randint(2**bits, (8, 32)), scales(1, 8, bits=bits)
    tensors = {"layer.qweight": packed(codes, bits).T, "layer.qzeros": qzeros, "layer.scales": scale}
    return stored(folder, {"quant_method": "gptq", "bits": bits, **config}, tensors).dense(), codes, scale.T.float()


@pytest.mark.parametrize("zero", [7, 8])
@pytest.mark.parametrize("form", ["gptq", "gptq_v2"])
def test_a_symmetric_matrix_is_centred_whichever_zero_point_it_stores(form, zero, tmp_path):
    values, codes, scale = gptq_with_zeros(tmp_path, packed(torch.full((1, 8), zero)), sym=True, checkpoint_format=form)
    torch.testing.assert_close(values, (codes - 8) * scale)


@pytest.mark.parametrize("bits", [4, 8])
def test_a_zero_point_of_0_gives_back_what_it_borrowed(bits, tmp_path):
    """GPTQModel writes the first format by subtracting from whole words."""
    zeros = torch.tensor([[5, 0, 9, 3, 0, 0, 1, 0]])
    qzeros = packed(zeros, bits) - packed(torch.ones(1, 8), bits)
    values, codes, scale = gptq_with_zeros(tmp_path, qzeros, bits, sym=False, meta={"quantizer": ["gptqmodel:5.0"]})
    torch.testing.assert_close(values, (codes - zeros.T) * scale)


def test_zero_points_that_autogptq_overwrote_are_refused(tmp_path):
    layer = module_of("auto_gptq", "nn_modules/qlinear/qlinear_cuda.py").QuantLinear(4, 32, 32, 32, False)
    zeros = torch.full((32, 1), 6.0).index_fill(0, torch.tensor([2]), 0)
    layer.pack(torch.nn.Linear(32, 32, bias=False), torch.ones(32, 1), zeros, layer.g_idx)
    tensors = {f"layer.{key}": tensor for key, tensor in layer.state_dict().items()}
    with pytest.raises(ValueError, match="zero points of layer were lost"):
        stored(tmp_path, {"quant_method": "gptq", "bits": 4, "sym": False}, tensors)


def test_an_fp8_matrix_may_end_in_part_of_a_block():
    values = fp8_scales(torch.ones(5, 4), torch.tensor([[2.0], [3.0]]), [4, 4])
    assert values[:, 0].tolist() == [2, 2, 2, 2, 3]


def top_logprobs(folder, load=load_runner, rows=4, **settings):
    runner = load(Settings(model=str(folder), dtype="float32", **settings))
    result = (
        runner.forward(Batch.of([Span(range(50, 90), 0, [[2, 0, 1]], rows)]))
        .sample(rows_for(rows, VOCABULARY, logprobs=5))
        .wait()
    )
    return torch.tensor([[value for _, value in row.top] for row in result.logprobs.values()])


def save_both(folder, reference, quantised, make, **options):
    """The checkpoint in `folder`, and in `plain` below it the same with the library's values."""
    reference.save_pretrained(plain := folder / "plain")
    tensors, values = load_file(plain / "model.safetensors"), load_file(plain / "model.safetensors")
    for key in filter(quantised, list(tensors)):
        config, parts, values[key] = make(*tensors.pop(key).shape, **options)
        tensors |= {key.removesuffix("weight") + name: part for name, part in parts.items()}
    for where, content in ((folder, tensors), (plain, values)):
        save_file({key: tensor.contiguous() for key, tensor in content.items()}, where / "model.safetensors")
    reference.config.quantization_config = config
    reference.config.save_pretrained(folder)


def is_projection(key):
    return ".layers." in key and key.endswith(("proj.weight", "_mqa.weight", "w1.weight", "w2.weight", "w3.weight"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "name", "quantised"),
    [
        ("llama", "awq", is_projection),
        ("llama", "gptq, activation order", lambda key: is_projection(key) or "lm_head" in key),
        ("qwen3", "W4A16, asymmetric", lambda key: is_projection(key) and "k_proj" not in key),
        ("mixtral", "gptq", is_projection),
        ("deepseek_v3", "W8A8", is_projection),
        ("qwen3", "fp8", is_projection),
    ],
)
def test_a_checkpoint_runs_as_its_expanded_values_do(family, name, quantised, tmp_path):
    make, options = SCHEMES[name]
    save_both(tmp_path, tiny_model(family), quantised, make, **options)
    expected = top_logprobs(tmp_path / "plain")
    one_rank = top_logprobs(tmp_path, kernels="torch")
    torch.testing.assert_close(one_rank, expected, atol=1e-3, rtol=0)
    assert (top_logprobs(tmp_path) - expected).abs().mean() < 0.04  # the kernels also round the activations


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "name", "width", "tolerance"),
    [
        ("llama", "awq", 128, 1e-3),
        ("mixtral", "gptq", 128, 1e-3),
        ("qwen3", "fp8", 128, 1e-3),
        # These shares cut through groups, so they are rounded again.
        ("qwen3", "W4A16, asymmetric", 96, 0.05),
        ("llama", "gptq, activation order", 96, 0.1),
    ],
)
def test_two_ranks_share_a_checkpoint(family, name, width, tolerance, tmp_path):
    make, options = SCHEMES[name]
    save_both(tmp_path, tiny_model(family, intermediate_size=width), is_projection, make, **options)
    two_ranks, one_rank = (top_logprobs(tmp_path, load, kernels="torch") for load in (ThreadedRunner, load_runner))
    torch.testing.assert_close(two_ranks, one_rank, atol=tolerance, rtol=0)


@pytest.mark.slow
def test_a_fused_mixture_reads_a_checkpoint_as_transformers_layers_do(tmp_path, monkeypatch):
    make, options = SCHEMES["gptq"]
    save_both(tmp_path, tiny_model("mixtral", head_dim=32), is_projection, make, **options)
    fused = top_logprobs(tmp_path)
    monkeypatch.setattr("bulkhead.model.cpu.runners.can_fuse", lambda *_: False)
    assert 0 < (fused - top_logprobs(tmp_path)).abs().mean() < 1e-3


@pytest.mark.slow
def test_gpt_oss_in_mxfp4(tmp_path):
    reference = tiny_model("gpt_oss", sliding_window=512)
    reference.save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    for name, parameter in reference.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, depth, width = parameter.shape
            blocks = torch.randint(256, (experts, width, depth // 32, 16), dtype=torch.uint8)
            exponents = torch.randint(122, 125, blocks.shape[:-1], dtype=torch.uint8)
            parameter.data = convert_moe_packed_tensors(blocks, exponents, dtype=torch.float32)
            del weights[name]
            weights |= {f"{name}_blocks": blocks, f"{name}_scales": exponents}
    save_file(weights, tmp_path / "model.safetensors")
    tiny_config("gpt_oss", sliding_window=512, quantization_config={"quant_method": "mxfp4"}).save_pretrained(tmp_path)
    check_against(reference, tmp_path, mixed_prompts(), kernels="torch")
    assert (top_logprobs(tmp_path) - top_logprobs(tmp_path, kernels="torch")).abs().mean() < 0.04


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3", "gpt2", "qwen3_moe"])
def test_quantising_at_load_costs_as_little_on_the_kernels_as_on_pytorch(family, tmp_path):
    """The two round to 8 bits in different ways, and only the kernels round activations."""
    tiny_model(family).save_pretrained(tmp_path)
    exact = top_logprobs(tmp_path, rows=40)

    def error(quantization, kernels):
        return (top_logprobs(tmp_path, rows=40, quantization=quantization, kernels=kernels) - exact).abs().mean()

    assert 0 < error("int8", "torch") < 0.04
    assert 0 < error("int8", "auto") < 2 * error("int8", "torch")
    assert error("int8", "auto") < error("int4", "auto") < 1.2 * error("int4", "torch")


def test_int4_keeps_the_sensitive_matrices_at_8_bits():
    settings = Settings(model="tiny", quantization="int4")
    quantiser, plain = Quantiser(settings, inspect("tiny", tiny_config("llama"))), torch.randn(64, 64)
    with_outliers = plain * torch.tensor([1e-3] * 2 + [1] * 62)
    cases = [(plain, Role.LAYER), (with_outliers, Role.LAYER), (plain, Role.ATTENTION_INPUT), (plain, Role.SENSITIVE)]
    formats = [quantiser(Linear(weight), role).format.name for weight, role in cases]
    assert formats == ["INT4", "INT8", "INT8", "FLOAT32"]


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "quantised by bitsandbytes"),
        ({"quant_method": "gptq", "bits": 3}, "bits 3"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 16}, "groups of 16"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "'marlin'"),
        ({"quant_method": "gptq", "bits": 4, "is_marlin_format": True}, "'marlin'"),
        ({"quant_method": "gptq", "bits": 4, "pack_dtype": "int16"}, "'int16'"),
        ({"quant_method": "awq", "version": "gemv"}, "'gemv'"),
        ({"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}, "'nvfp4-pack-quantized'"),
        ({"quant_method": "compressed-tensors", "format": "pack-quantized", "transform_config": {"a": 1}}, "transform"),
    ],
)
def test_another_scheme_is_refused_by_name_before_any_weight_is_read(config, cause, tmp_path):
    tiny_config("llama", quantization_config=config).save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match=cause):
        load_runner(Settings(model=str(tmp_path)))


def test_a_quantisation_that_config_json_does_not_mention_is_refused_before_the_download(tmp_path):
    tiny_config("llama").save_pretrained(tmp_path)
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    with pytest.raises(ConfigError, match=r"described only by hf_quant_config\.json"):
        check_models(Settings(model=str(tmp_path)))


def test_quantised_experts_that_the_model_cannot_take_are_refused_before_the_download(tmp_path):
    tiny_config("llama4_text", quantization_config={"quant_method": "gptq", "bits": 4}).save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match="each expert as a linear layer"):
        check_models(Settings(model=str(tmp_path)))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma4_text", "qwen3_vl_moe"])
def test_fp8_that_is_stored_by_expert(family, tmp_path):
    if family == "qwen3_vl_moe":
        reference = save_tiny(family, tmp_path / "plain")
    else:
        (reference := tiny_model(family, enable_moe_block=True, layer_types=["full_attention"] * 4)).save_pretrained(
            tmp_path / "plain"
        )
    tensors = {key: value for key, value in reference.state_dict().items() if ".experts." not in key}
    make, options = SCHEMES["FP8 by channel"]
    for module, experts in ((name, each) for name, each in reference.named_modules() if name.endswith(".experts")):
        for number in range(len(experts.down_proj)):
            gate, up = experts.gate_up_proj.data[number].chunk(2)
            for name, matrix in {"gate": gate, "up": up, "down": experts.down_proj.data[number]}.items():
                config, parts, values = make(*matrix.shape, **options)
                matrix[:] = values
                tensors |= {f"{module}.{number}.{name}_proj.{key}": part for key, part in parts.items()}
    save_file(reference.state_dict(), tmp_path / "plain" / "model.safetensors")
    save_file(tensors, tmp_path / "model.safetensors")
    reference.config.quantization_config = config
    reference.config.save_pretrained(tmp_path)
    ours, expected = (top_logprobs(folder, kernels="torch") for folder in (tmp_path, tmp_path / "plain"))
    torch.testing.assert_close(ours, expected, atol=1e-3, rtol=0)


def test_a_checkpoints_method_is_refused_for_weights_that_are_not_quantised(tmp_path):
    tiny_config("llama").save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match=r"quantization is 'fp8', but .* is not a quantised checkpoint"):
        check_models(Settings(model=str(tmp_path), quantization="fp8"))
