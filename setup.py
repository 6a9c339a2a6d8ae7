"""Builds the CPU kernels, once for each instruction set. Without a compiler the engine falls back to PyTorch."""

import copy
import os
import platform
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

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


class ParallelBuild(build_ext):
    """All builds compile one source file, so each needs its own folder for the object file."""

    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = os.cpu_count()

    def build_extension(self, extension: Extension) -> None:
        own = copy.copy(self)
        own.build_temp = os.path.join(self.build_temp, extension.name)
        build_ext.build_extension(own, extension)


setup(
    cmdclass={"build_ext": ParallelBuild},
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
    ],
)
