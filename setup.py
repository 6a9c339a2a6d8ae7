"""Builds the CPU kernels, once for each instruction set. Without a compiler the engine falls back to PyTorch."""

import platform
from pathlib import Path

from setuptools import Extension, setup

KERNELS = Path("backend/bulkhead/model/cpu/kernels")
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
X86 = {
    "avx2": AVX2,
    "avx_vnni": [*AVX2, "-mavxvnni"],
    "avx512": AVX512,
    "avx512_vnni": [*AVX512, "-mavx512vnni"],
    "avx512_bf16": [*AVX512, "-mavx512vnni", "-mavx512bf16"],
}
COMMON = ["-std=c++17", "-O3", "-g0", "-ffp-contract=fast", "-fno-math-errno", "-fvisibility=hidden", "-pthread", "-w"]

setup(
    ext_modules=[
        Extension(
            f"bulkhead.model.cpu._{name}",
            [str(KERNELS / "exports.cpp")],
            depends=sorted(map(str, KERNELS.glob("*.h"))),
            extra_compile_args=[*COMMON, *flags],
            extra_link_args=["-pthread"],
            optional=True,
        )
        for name, flags in (X86 if platform.machine() == "x86_64" else {"portable": []}).items()
    ]
)
