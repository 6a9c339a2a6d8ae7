PYTHON ?= python3
BIN := .venv/bin
KERNELS := $(wildcard backend/bulkhead/model/cpu/kernels/*)

# Modules are compiled when they are first imported, and not all at install. The tests' many processes need that kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo lint quick test

install: .venv/installed

# Also builds the CPU kernels. Some wheels are wanted only for their data: real chat templates and vocabularies.
.venv/installed: pyproject.toml setup.py constraints.txt $(wildcard tests/*-packages.txt) $(KERNELS)
	@echo "Installing into .venv; the first time takes a few minutes."
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[test]'
	$(BIN)/pip install --quiet --no-compile --no-deps --requirement tests/data-packages.txt
	$(BIN)/pip install --quiet --no-compile --no-deps --requirement tests/reference-packages.txt \
		--upgrade --target .venv/references --only-binary :all: --python-version 3.11
	touch $@

demo: install
	$(BIN)/python client_examples/demo.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

quick: install
	$(BIN)/pytest --quiet -m "not slow"

# Three processes even on two cores, since many tests wait for a server. Their idle threads must not spin.
test: lint
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -m "not serial" --numprocesses 3 --dist loadfile
	$(BIN)/pytest -m serial
