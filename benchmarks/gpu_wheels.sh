#!/usr/bin/env bash
# Downloads into gpu-wheels/ what gpu_check.sh needs beyond a usual PyTorch machine with Python 3.12. See docs/gpu.md.
set -euo pipefail
cd "$(dirname "$0")/.."
packages=(
  transformers peft huggingface-hub httpx2 httpcore2 truststore
  xgrammar apache-tvm-ffi llguidance lark cachetools openai-harmony
  pydantic pydantic-core annotated-types typing-inspection typing-extensions
  jsonschema jsonschema-specifications referencing rpds-py
  fqdn isoduration arrow tzdata jsonpointer rfc3339-validator rfc3986-validator uri-template
  babel dateparser python-dateutil pytz six tzlocal text2num
)
rm -rf gpu-wheels
"${PYTHON:-python3}" -m pip download --quiet --dest gpu-wheels --constraint constraints.txt --no-deps --only-binary :all: \
  --python-version 3.12 --platform manylinux2014_x86_64 --platform manylinux_2_28_x86_64 --platform manylinux_2_31_x86_64 \
  "${packages[@]}"
du --summarize --human-readable gpu-wheels
