#!/usr/bin/env bash
# Tests and measures the CUDA path, with no network and no Triton server. See docs/gpu.md.
set -uo pipefail
all_parts=(start kernels speed models quantised mixture drafted baselines)
is_part() { local each; for each in "${all_parts[@]}"; do [[ $each == "$1" ]] && return; done; }
if [[ $# -eq 0 || $1 == -* ]] || is_part "$1"; then
  echo "usage: $0 FOLDER [PART...]" >&2
  echo "Each part ends within 10 minutes and writes FOLDER/PART.log. By default, all: ${all_parts[*]}" >&2
  exit 2
fi
results=$(realpath --canonicalize-missing -- "$1")
shift
parts=("${@:-${all_parts[@]}}")
for part in "${parts[@]}"; do
  is_part "$part" || { echo "There is no part '$part'; the parts are ${all_parts[*]}" >&2; exit 2; }
done
mkdir -p "$results" || exit

python=${PYTHON:-python3}
[[ $python == */* ]] && python=$(realpath --no-symlinks "$python")
cd "$(dirname "$0")/.." || exit
packages=$(mktemp --directory)
trap 'rm -rf "$packages"' EXIT
export PYTHONPATH=$PWD/backend:$PWD/render:$packages PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1
unset PYTHONDONTWRITEBYTECODE
if [[ -d gpu-wheels ]]; then
  "$python" -m pip install --quiet --no-index --no-deps --no-compile --root-user-action ignore \
    --target "$packages" gpu-wheels/*.whl || exit
fi

"$python" -c 'import torch' 2>/dev/null || { echo "$python has no PyTorch: set PYTHON to one that has" >&2; exit 1; }
sizes=()
if [[ ${TRITON_INTERPRET:-} == 1 ]]; then
  sizes=(--shape tiny --streams 1 2 --prompt-tokens 2 --new-tokens 4)
else
  "$python" -c 'import sys, torch; torch.cuda.is_available() or sys.exit("PyTorch sees no GPU; TRITON_INTERPRET=1 rehearses without one")' || exit
fi

# It leaves time to install the wheels.
limited() { timeout --verbose --kill-after 10 540 "$python" "$@"; }
# Most of the tests' time goes to compiling kernels, which takes a core and leaves the GPU idle.
run_tests() { limited -m pytest --verbose --tb short --confcutdir tests/gpu --numprocesses auto --maxprocesses 6 "$@"; }
measure() { limited benchmarks/gpu.py "${sizes[@]}" --cases "$@"; }

run_part() {
  local tests=tests/gpu/on_device
  case $1 in
    start) run_tests --numprocesses 0 $tests/test_engine.py::test_guided_and_drafted_requests_share_steps ;;
    kernels) run_tests $tests/test_{attention,layers,products,sampler}.py tests/gpu/test_compilation.py ;;
    speed) measure bf16 gptq ;;
    models) run_tests $tests --ignore=$tests/test_{attention,layers,products,sampler}.py ;;
    quantised) measure bf16 int4 int8 awq fp8 ;;
    mixture) measure mixture mixture-int4 ;;
    drafted) measure bf16 eagle3 ;;
    baselines) measure bf16 transformers ;;
  esac
}

status=0
for part in "${parts[@]}"; do
  SECONDS=0 outcome=passed
  run_part "$part" 2>&1 | tee "$results/$part.log" || { outcome=FAILED status=1; }
  echo "$part $outcome after $SECONDS s" | tee --append "$results/$part.log"
  [[ $part == start && $outcome == FAILED ]] && break
done
exit $status
