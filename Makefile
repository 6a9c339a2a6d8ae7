PYTHON ?= python3
BIN := .venv/bin
KERNELS := $(wildcard backend/bulkhead/model/cpu/kernels/*)
# PyTorch's build: cpu, or cuda where NVIDIA's driver shows a GPU.
TORCH ?= $(if $(shell nvidia-smi --list-gpus 2>/dev/null | grep '^GPU'),cuda,cpu)

# Modules are compiled when they are first imported, and not all at install. The tests' many processes need that kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install pins demo lint quick programs helm test

install: .venv/installed

# Also builds the CPU kernels. Some wheels are wanted only for their data: real chat templates and vocabularies.
.venv/installed: pyproject.toml setup.py constraints.txt $(wildcard tests/*-packages.txt) $(KERNELS)
	@echo "Installing into .venv; the first time takes a few minutes."
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
ifeq ($(TORCH),cpu)
	$(BIN)/pip install --quiet --no-compile --no-deps --retries 1 --timeout 20 \
		--index-url https://download.pytorch.org/whl/cpu "$$(grep '^torch==' constraints.txt)+cpu" \
		|| echo "PyTorch's CPU build is out of reach, so this takes the one from PyPI, with 3 GB of CUDA."
endif
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[test]'
	$(BIN)/pip install --quiet --no-compile --no-deps --requirement tests/data-packages.txt
	$(BIN)/pip install --quiet --no-compile --no-deps --requirement tests/reference-packages.txt \
		--upgrade --target .venv/references --only-binary :all: --python-version 3.11
	$(BIN)/pip install --quiet --no-compile --no-deps --requirement tests/speculators-packages.txt \
		--upgrade --target .venv/speculators
	touch $@

# It keeps the versions that are there; add UPGRADE='--upgrade-package NAME' to move one.
# Each build of PyTorch names its own CUDA libraries, so those are left out.
pins: install
	$(BIN)/uv pip compile pyproject.toml --quiet --all-extras --no-annotate --custom-compile-command 'make pins' \
		--python-version 3.11 --python-platform x86_64-manylinux_2_35 --output-file constraints.txt $(UPGRADE)
	sed -i -E '/^(cuda-|nvidia-(cu|nccl|nv))/d' constraints.txt

demo: install
	$(BIN)/python client_examples/demo.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

quick: install
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --quiet -m "not slow" --numprocesses 2 --dist loadfile --no-loadscope-reorder

# For the tests of the review page and of the response store. Each is also the name of its Debian package.
programs:
	@for name in chromium redis-server; do \
		command -v $$name >/dev/null || { test "$$(id -u)" = 0 && apt-get update -qq \
			&& DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $$name >/dev/null; } \
			|| { echo "The tests need $$name: sudo apt-get install $$name"; exit 1; }; \
	done

# For the tests of the chart.
helm: install
	@command -v helm >/dev/null || test -x .venv/helm/bin/helm \
		|| micromamba create --yes --quiet --prefix "$$PWD/.venv/helm" --channel conda-forge kubernetes-helm \
		|| { echo "The tests need helm on the PATH, or micromamba to install it"; exit 1; }

# Three processes even on two cores, since many tests wait for a server. Their idle threads must not spin.
test: lint programs helm
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -m "not serial" --numprocesses 3 --dist loadfile --no-loadscope-reorder
	$(BIN)/pytest -m serial
