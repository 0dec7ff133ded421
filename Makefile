PYTHON ?= python3
OUT ?= gpu-results
BIN := .venv/bin
INSTALLED := .venv/.installed
READY := .venv/.ready
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test lint format gpu-check

# A pool of 2048 cells under a prompt of about 5,000 tokens, so that pages are evicted.
demo: $(INSTALLED)
	$(BIN)/python examples/generate.py --kv-evict lrfu --kv-budget 1024 --kv-resident 2048 \
		--dump-kv-select trace.bin
	$(BIN)/python -m kvstream_torch replay trace.bin

test: lint
	$(BIN)/python -m pytest -n 2 --dist loadgroup

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: $(READY)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

# Installs and downloads nothing: PYTHON must have torch, Triton, transformers, numba and pytest.
# PART names some parts, as in `make gpu-check PART="parity job"`, and OUT where their logs go.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(PART) --out "$(OUT)"

$(BIN)/python:
	$(PYTHON) -m venv .venv

# The demo installs only what a user would, and the other targets add the tools and the peers.
$(INSTALLED): setup.py constraints.txt | $(BIN)/python
	@echo "Installing into .venv; PyTorch can take a few minutes."
	$(INSTALL) .
	touch $@

$(READY): setup.py constraints.txt | $(BIN)/python
	$(INSTALL) ".[dev]"
	touch $(INSTALLED) $@
