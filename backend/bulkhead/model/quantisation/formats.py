"""The formats of quantised checkpoints. Their schemes for activations and for the KV cache are not used."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from bulkhead.model.quantisation.matrix import CODE_OFFSET, GROUP, LINEAR_LEVELS, Quantised, in_groups, two_in_a_byte
from bulkhead.model.quantisation.rounding import quantise

METHODS = ("fp8", "gptq", "awq", "compressed-tensors", "mxfp4")
TWICE_FP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]
"""Which nibble of a word holds each of its eight columns."""
_COMPRESSED_FORMATS = ("int-quantized", "float-quantized", "naive-quantized", "pack-quantized", "mixed-precision")
_UNUSED = (
    *("activation_scale", "input_scale", "input_zero_point", "output_scale", "output_zero_point"),
    *("q_scale", "k_scale", "v_scale", "kv_scale", "prob_scale", "k_zero_point", "v_zero_point"),
)
"""For rounding activations and the KV cache, which we keep more exactly."""
OWN_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json", "quantization_config.json")
"""Where ModelOpt, AutoGPTQ, AutoAWQ and others describe a quantisation that config.json may not mention."""

Json = Mapping[str, Any]
Slices = dict[str, Any]
"""Of safetensors files, by key. Each is read when it is indexed."""


class UnknownScheme(ValueError):
    pass


@dataclass(frozen=True)
class StoredMatrix:
    key: str
    """Of the parameter that it stands for."""
    shape: tuple[int, ...]
    read: Callable[[], Quantised]
    is_transposed: bool = False
    """Whether the parameter has the depth before the rows."""


def stored_bits(config: Json) -> int:
    """The fewest that a weight has. Raises UnknownScheme for what we cannot read."""
    match method := config.get("quant_method"):
        case "fp8":
            _require("fmt", config.get("fmt", "e4m3"), "e4m3")
            return 8
        case "mxfp4":
            return 4
        case "gptq":
            _require("checkpoint_format", _gptq_format(config), "gptq", "gptq_v2")
            _require("pack_dtype", str(config.get("pack_dtype") or "int32").removeprefix("torch."), "int32")
            _require("adapter", config.get("adapter") or None, None)
            return _integer_bits(config.get("bits"), config.get("group_size"))
        case "awq":
            _require("version", str(config.get("version") or config.get("format") or "gemm").lower(), "gemm")
            _require("bits", config.get("bits", 4), 4)
            _require("zero_point", config.get("zero_point", True), True)
            return _integer_bits(4, config.get("group_size"))
        case "compressed-tensors":
            return _compressed_bits(config)
    raise UnknownScheme(
        f"it is quantised by {method or 'an unnamed method'}; the methods served are {', '.join(METHODS)}"
    )


def take_matrices(config: Json, slices: Slices) -> Iterator[StoredMatrix]:
    """Takes each quantised matrix's tensors out of `slices`."""
    method = config["quant_method"]
    for key in list(slices):
        module, _, name = key.rpartition(".")
        if key not in slices:
            continue
        if name in _UNUSED:
            del slices[key]
        elif name == "qweight":
            yield (_gptq if method == "gptq" else _awq)(module, _take(slices, f"{module}.", _GPTQ_NAMES), config)
        elif name == "weight_packed":
            yield _packed_integers(module, _take(slices, f"{module}.weight_", _COMPRESSED_NAMES))
        elif method == "mxfp4" and key.endswith("_blocks"):
            yield _mxfp4(stem := key.removesuffix("_blocks"), _take(slices, f"{stem}_", ("blocks", "scales")))
        elif slices[key].get_dtype() in ("F8_E4M3", "I8") and len(slices[key].get_shape()) > 1:
            parts = {"values": slices.pop(key), **_take(slices, f"{key}_", ("scale_inv", *_COMPRESSED_NAMES))}
            yield _bytes(key, parts, config)


_GPTQ_NAMES = ("qweight", "qzeros", "scales", "g_idx")
_COMPRESSED_NAMES = ("packed", "scale", "zero_point", "shape", "g_idx")


def _require(name: str, value: Any, *served: Any) -> None:
    if value not in served:
        raise UnknownScheme(f"its quantisation has {name} {value!r}, not {' or '.join(map(repr, served))}")


def _integer_bits(bits: Any, group_size: int | None) -> int:
    _require("bits", bits, 4, 8)
    if group_size and group_size > 0 and group_size % GROUP:
        raise UnknownScheme(f"its quantisation has groups of {group_size}, which is no multiple of {GROUP}")
    return int(bits)


def _gptq_format(config: Json) -> str:
    if config.get("is_marlin_format"):
        return "marlin"
    return str(config.get("checkpoint_format") or config.get("format") or "gptq")


def _compressed_bits(config: Json) -> int:
    _require("format", config.get("format"), *_COMPRESSED_FORMATS)
    _require("sparsity_config", (config.get("sparsity_config") or {}).get("format", "dense"), "dense")
    _require("transform_config", config.get("transform_config") or None, None)
    bits = 8
    for group in config.get("config_groups", {}).values():
        _require("format", group.get("format") or config["format"], *_COMPRESSED_FORMATS)
        if weights := group.get("weights"):
            _require("strategy", weights.get("strategy"), "tensor", "channel", "group", "block")
            _require("bits of floats", weights["num_bits"] if weights.get("type") == "float" else 8, 8)
            bits = min(bits, _integer_bits(weights["num_bits"], weights.get("group_size")))
    return bits


def _take(slices: Slices, prefix: str, names: tuple[str, ...]) -> Slices:
    return {name: slices.pop(prefix + name) for name in names if prefix + name in slices}


def _fields(words: torch.Tensor, bits: int) -> torch.Tensor:
    """The unsigned fields of each word along the last axis, the lowest first."""
    octets = words.contiguous().view(torch.uint8)
    return octets if bits == 8 else torch.stack([octets & 15, octets >> 4], dim=-1).flatten(-2)


def _integers(
    values: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor | None, bits: int, group_of: torch.Tensor | None
) -> Quantised:
    """Each weight is scale * (value - zero), with `values` [rows, depth] and the others [rows or 1, their own groups].

    `zeros` are by default in the middle of the range. `group_of` gives each input's group, where those are not runs.
    """
    (rows, depth), order = values.shape, None
    if group_of is None:
        group_of = torch.arange(depth) // -(-depth // scales.shape[1])
    elif (group_of.diff() < 0).any():
        group_of, order = group_of.long().sort(stable=True)
        values, order = values[:, order], order.int()
    firsts = group_of[::GROUP].long()
    are_aligned = torch.equal(firsts.repeat_interleave(GROUP)[:depth], group_of.long())
    if not are_aligned or (order is not None and depth % GROUP):
        raise UnknownScheme(f"its quantisation has groups that are no multiple of {GROUP}")
    scales = scales.expand(rows, -1)[:, firsts].half()
    if zeros is not None:
        zeros = zeros.expand(rows, -1)[:, firsts].half() - 2 ** (bits - 1)
        zeros = zeros if zeros.any() else None
    codes, levels = (two_in_a_byte(in_groups(values)), LINEAR_LEVELS) if bits == 4 else (in_groups(values), None)
    return Quantised((rows, depth), codes.contiguous(), scales, zeros, levels, order)


def _gptq(module: str, parts: Slices, config: Json) -> StoredMatrix:
    """A module may have other bits than the config's, so they are read from the shapes."""
    (words, rows), zero_words = parts["qweight"].get_shape(), parts["qzeros"].get_shape()[1]
    _require("bits", bits := 32 * zero_words // rows, 4, 8)

    def read() -> Quantised:
        zeros = _gptq_zeros(module, parts["qzeros"][...], bits, config)
        group_of = parts["g_idx"][...] if "g_idx" in parts else None
        return _integers(_fields(parts["qweight"][...].T, bits), parts["scales"][...].T, zeros, bits, group_of)

    return StoredMatrix(f"{module}.weight", (rows, words * 32 // bits), read)


def _gptq_zeros(module: str, words: torch.Tensor, bits: int, config: Json) -> torch.Tensor | None:
    """[rows, groups], or None where all are in the middle of the range."""
    stored = _fields(words, bits)
    if config.get("sym"):
        # Writers disagree on what a symmetric matrix stores: 7 or 8 for 4 bits, whatever the format's name says.
        if (stored == stored.flatten()[0]).all():
            return None
        if not config.get("dynamic"):  # which can make single modules asymmetric
            raise UnknownScheme(f"its quantisation is symmetric, but the zero points of {module} differ")
    if _gptq_format(config) == "gptq_v2":
        return stored.T.int()
    # The format stores each zero point one too low, so 0 becomes -1. GPTQModel subtracts from the whole word, which
    # borrows from the next field and can be undone. AutoGPTQ sets every bit above it, which loses those zero points.
    is_full = stored.unflatten(-1, (-1, 32 // bits))[..., -2:] == 2**bits - 1
    if is_full.all(-1).any() and "gptqmodel" not in str(config.get("meta")).lower():
        raise UnknownScheme(f"some zero points of {module} were lost to an overflow when it was packed")
    one_in_each_field = 0x11111111 if bits == 4 else 0x01010101
    return _fields((words.long() + one_in_each_field).int(), bits).T.int()


def _awq(module: str, parts: Slices, config: Json) -> StoredMatrix:
    def columns(name: str) -> torch.Tensor:
        return _fields(parts[name][...], 4).unflatten(1, (-1, 8))[..., _AWQ_PLACES].flatten(1).T

    def read() -> Quantised:
        return _integers(columns("qweight"), parts["scales"][...].T, columns("qzeros"), 4, None)

    depth, words = parts["qweight"].get_shape()
    return StoredMatrix(f"{module}.weight", (8 * words, depth), read)


def _packed_integers(module: str, parts: Slices) -> StoredMatrix:
    rows, depth = parts["shape"][...].tolist()
    _require("bits", bits := 32 * parts["packed"].get_shape()[1] // depth, 4, 8)

    def read() -> Quantised:
        scales, zeros = torch.atleast_2d(parts["scale"][...]), None
        if "zero_point" in parts:
            stored = torch.atleast_2d(parts["zero_point"][...])
            zeros = _fields(stored.T, bits).T[:rows] if stored.dtype == torch.int32 else stored.int() + 2 ** (bits - 1)
        return _integers(_fields(parts["packed"][...], bits)[:, :depth], scales, zeros, bits, _group_of(parts))

    return StoredMatrix(f"{module}.weight", (rows, depth), read)


def _group_of(parts: Slices) -> torch.Tensor | None:
    return group_of if "g_idx" in parts and (group_of := parts["g_idx"][...]).min() >= 0 else None


def _bytes(key: str, parts: Slices, config: Json) -> StoredMatrix:
    """FP8 or int8, a weight to a byte."""
    shape = tuple(parts["values"].get_shape())
    if not (scale := parts.get("scale_inv") or parts.get("scale")):
        raise UnknownScheme(f"its checkpoint has no scale for {key}")
    groups = config.get("config_groups", {}).values()
    structures = ((group.get("weights") or {}).get("block_structure") for group in groups)
    block = config.get("weight_block_size") or next(filter(None, structures), None)

    def read() -> Quantised:
        values, scales = parts["values"][...], scale[...]
        zeros = torch.atleast_2d(parts["zero_point"][...]) if "zero_point" in parts else None
        if values.dtype != torch.int8:
            return _float8(values, scales, block)
        scales = torch.atleast_2d(scales)
        _require("scales for each row", len(scales) if len(shape) == 2 else 0, 1, shape[0])
        zeros = None if zeros is None else zeros.int() + CODE_OFFSET
        return _integers(values.view(torch.uint8) ^ CODE_OFFSET, scales, zeros, 8, _group_of(parts))

    return StoredMatrix(key, shape, read)


def _float8(values: torch.Tensor, scales: torch.Tensor, block: list[int] | None) -> Quantised:
    """Blocks that cut through our groups are rounded again, to int8."""
    rows, each = values.flatten(0, -2), fp8_scales(values, scales, block).flatten(0, -2)
    by_group = each[:, ::GROUP].contiguous()
    if each.stride(1) and not torch.equal(by_group.repeat_interleave(GROUP, 1)[:, : rows.shape[1]], each):
        return quantise(values.float() * each.view(values.shape), 8)
    return Quantised(tuple(values.shape), in_groups(rows.view(torch.uint8)), by_group, is_float8=True)


def fp8_scales(values: torch.Tensor, scales: torch.Tensor, block: list[int] | None) -> torch.Tensor:
    """One for each value. `scales` are for the whole, each row or each block, of which the last may be short."""
    scales = (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()
    scales = scales.reshape(*scales.shape, *[1] * (values.ndim - scales.ndim))
    for axis in (-2, -1):
        count, size = scales.shape[axis], values.shape[axis]
        if 1 < count < size:
            span = block[axis] if block and -(-size // block[axis]) == count else size // count
            scales = scales.repeat_interleave(span, axis).narrow(axis, 0, size)
    return scales.expand(values.shape)


def _mxfp4(key: str, parts: Slices) -> StoredMatrix:
    *rows, groups, _ = parts["blocks"].get_shape()

    def read() -> Quantised:
        scales = (parts["scales"][...].float() - 128).exp2().half()  # 127 is the bias, and the levels are doubled
        codes = two_in_a_byte(_fields(parts["blocks"][...], 4))
        return Quantised((*rows, groups * GROUP), codes.flatten(0, -3), scales.flatten(0, -2), levels=TWICE_FP4)

    return StoredMatrix(key, (*rows, groups * GROUP), read, is_transposed=True)
