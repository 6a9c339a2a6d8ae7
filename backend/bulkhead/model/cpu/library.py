"""Loads the native kernels that suit this processor. The structures mirror those in kernels/."""

import ctypes
import importlib.util
from ctypes import Structure, c_float, c_int32, c_uint8, c_void_p
from functools import cache

import numpy as np
import torch

from bulkhead.model import batch as values

_AVX512 = {"avx512_f", "avx512_bw", "avx512_dq", "avx512_vl"}
_AVX2 = {"avx2", "fma3", "f16c"}
_BUILDS = {
    "avx512_bf16": _AVX512 | {"avx512_vnni", "avx512_bf16"},
    "avx512_vnni": _AVX512 | {"avx512_vnni"},
    "avx512": _AVX512,
    "avx_vnni": _AVX2 | {"avx_vnni"},
    "avx2": _AVX2,
    "portable": set(),
}


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Matrix(Structure):
    _fields_ = (
        _fields(c_void_p, "weights bias order outliers outlier_weights")
        + _fields(c_int32, "columns depth format has_zeros outlier_count")
        + _fields(c_uint8 * 16, "codes")
    )


class Batch(Structure):
    _POINTERS = "tokens positions last_seen slots sequences block_tables"
    _fields_ = _fields(c_void_p, _POINTERS) + _fields(c_int32, "size table_width")

    @classmethod
    def of(cls, batch: values.Batch, group: int = 0) -> "Batch":
        """For one group of layers."""
        tables = np.ascontiguousarray(batch.block_tables[group])
        arrays = batch.tokens, batch.positions, batch.last_seen, batch.cache_slots(group), batch.sequences, tables
        described = cls(*map(address, arrays), len(batch.tokens), tables.shape[1])
        described.arrays = arrays  # so that they live as long as their addresses
        return described


class Attention(Structure):
    _fields_ = (
        _fields(c_void_p, "keys values sinks")
        + _fields(c_int32, "heads kv_heads head_size width window chunk")
        + _fields(c_float, "scale soft_cap")
    )


class LowRank(Structure):
    _fields_ = _fields(c_void_p, "down up") + _fields(c_int32, "rank depth columns first_column is_float32")


class Router(Structure):
    _fields_ = _fields(Matrix, "matrix") + _fields(c_int32, "experts chosen normalises")


class LlamaLayer(Structure):
    _fields_ = (
        _fields(Matrix, "qkv output gate_up down")
        + _fields(Router, "router")
        + _fields(Attention, "attention")
        + _fields(c_void_p, "attention_norm mlp_norm query_norm key_norm")
        + _fields(c_int32, "rotates")
    )


class Llama(Structure):
    _fields_ = (
        _fields(Matrix, "embedding head")
        + _fields(c_void_p, "layers final_norm rotations")
        + _fields(c_int32, "layer_count")
        + _fields(c_float, "epsilon embedding_scale")
    )


_ROW_ARRAYS = (
    "temperature top_p min_p uniform top_k mask_rows masks adjust_starts adjust_tokens adjust_penalties adjust_biases"
)


class SampleRows(Structure):
    _fields_ = _fields(c_void_p, _ROW_ARRAYS) + _fields(c_int32, "count mask_words")

    @classmethod
    def of(cls, rows: values.SampleRows) -> "SampleRows":
        arrays = (getattr(rows, name) for name in _ROW_ARRAYS.split())
        return cls(*map(address, arrays), len(rows.temperature), rows.masks.shape[1])


def address(array: np.ndarray | torch.Tensor | None) -> int | None:
    """Of a contiguous array, which the caller keeps alive."""
    if array is None:
        return None
    return array.data_ptr() if isinstance(array, torch.Tensor) else array.ctypes.data


class Library:
    """One build of the kernels. A call releases the GIL."""

    def __init__(self, name: str, path: str) -> None:
        self.name = name
        self._functions = ctypes.CDLL(path)
        self.panel_width: int = self._functions.panel_width()
        self.call("set_threads", torch.get_num_threads())

    def call(self, function: str, *arguments: int | Structure | np.ndarray | torch.Tensor | None) -> None:
        if getattr(self._functions, function)(*map(_as_c_argument, arguments)):
            raise MemoryError(f"out of memory in the {function} kernel")


def _as_c_argument(value: int | Structure | np.ndarray | torch.Tensor | None) -> object:
    if isinstance(value, int):
        return value
    return ctypes.byref(value) if isinstance(value, Structure) else c_void_p(address(value))


@cache
def libraries() -> list[Library]:
    """The builds that were installed and that this processor can run, fastest first."""
    features = {feature for feature, present in torch.cpu.get_capabilities().items() if present is True}
    names = [name for name in _BUILDS if _BUILDS[name] <= features]
    if "amx_bf16" in features:  # on these Xeons, the bf16 dot product has half the peak of float32's
        names.sort(key=lambda name: name == "avx512_bf16")
    specs = {name: importlib.util.find_spec(f"{__package__}._{name}") for name in names}
    return [Library(name, spec.origin) for name, spec in specs.items() if spec and spec.origin]
