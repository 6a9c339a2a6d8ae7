#!/usr/bin/env bash
# usage: environment.sh FOLDER CONSTRAINTS
# In an NGC image of Triton: makes a virtual environment with PyTorch, whose packages the Python backend finds.
set -euo pipefail
folder=$1 constraints=$2

python3 -m venv "$folder"

# NGC's own packages need other versions of pydantic and starlette than ours. So only the Python backend's stub gets
# our packages, in front of NGC's, and every other Python program of the image stays as it was.
ours=$("$folder/bin/python" -c 'import site; print(site.getsitepackages()[0])')
theirs=$(python3 -c 'import site; print(site.getsitepackages()[0])')
mkdir -p "$theirs"
echo "import os, sys; os.readlink('/proc/self/exe').endswith('/triton_python_backend_stub') and sys.path.insert(0, '$ours')" \
  > "$theirs/bulkhead.pth"

# PyPI's build is for CUDA 13, whose driver a machine that runs an image of CUDA 12 need not have.
torch=$(grep '^torch==' "$constraints")
if [[ ${CUDA_VERSION:-} == 12.* ]]; then
  "$folder/bin/pip" install --no-cache-dir --index-url https://download.pytorch.org/whl/cu126 "$torch+cu126"
else
  "$folder/bin/pip" install --no-cache-dir --constraint "$constraints" "$torch"
fi
