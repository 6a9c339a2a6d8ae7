#!/usr/bin/env bash
# Tests and measures the CUDA path, with no network and no Triton server. Arguments go to gpu.py. See docs/gpu.md.
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
packages=$(mktemp --directory)
trap 'rm -rf "$packages"' EXIT
export PYTHONPATH=$PWD/backend:$PWD/render:$packages

if [[ -d gpu-wheels ]]; then
  "$python" -m pip install --quiet --no-index --no-deps --no-compile --target "$packages" gpu-wheels/*.whl || exit
fi
if [[ ${TRITON_INTERPRET:-} != 1 ]]; then
  "$python" -c 'import sys, torch; torch.cuda.is_available() or sys.exit("PyTorch sees no GPU; see docs/gpu.md")' || exit
fi

status=0
# Most of the tests' time goes to compiling kernels, which takes a core and leaves the GPU idle.
"$python" -m pytest --quiet --confcutdir tests/gpu --numprocesses auto --maxprocesses 6 tests/gpu || status=1
"$python" benchmarks/gpu.py "$@" || status=1
exit $status
