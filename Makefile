PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test lint format gpu-check

# A pool of 2048 cells under a prompt of about 5,000 tokens, so that pages are evicted.
demo: $(READY)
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
gpu-check:
	$(PYTHON) -m kvstream_torch parity --device cuda
	HF_HUB_OFFLINE=1 $(PYTHON) -m pytest -m gpu
	$(PYTHON) -m kvstream_torch bench --device cuda --shape llama-3.2-1b --contexts 1k,32k,128k

$(READY): setup.py constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
