PYTHON ?= python3
OUT ?= gpu-results
BIN := .venv/bin
INSTALLED := .venv/.installed
READY := .venv/.ready
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
VLLM_BIN := .venv-vllm/bin
VLLM_READY := .venv-vllm/.ready
VLLM_STANDIN := tests/vllm/standin

.PHONY: demo demo-simulated test test-slow lint format gpu-check vllm-env test-vllm

# A pool of 2048 cells under a prompt of about 5,000 tokens, so that pages are evicted.
demo: $(INSTALLED)
	$(BIN)/python examples/generate.py --kv-evict lrfu --kv-budget 1024 --kv-resident 2048 \
		--dump-kv-select trace.bin
	$(BIN)/python -m kvstream_torch replay trace.bin

# The same command with --device cuda, on compiled kernels and with no GPU. It needs g++.
demo-simulated: $(INSTALLED)
	$(BIN)/python -m tests.programs.demo_simulated

test: lint
	$(BIN)/python -m pytest -n 2 --dist loadgroup -m "not slow"

test-slow: $(READY)
	$(BIN)/python -m pytest -n 2 -m slow

# Every rank imports vLLM anew, which is several times slower without bytecode.
test-vllm: $(VLLM_READY)
	CUDA_VISIBLE_DEVICES= PYTHONDONTWRITEBYTECODE= \
		$(VLLM_BIN)/python -m pytest -n 2 --dist loadfile tests/vllm

vllm-env: $(VLLM_READY)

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

# vLLM's own wheel on our development torch, without what only CUDA needs. It wants an older
# transformers and numba than .venv has.
$(VLLM_READY): setup.py constraints.txt $(VLLM_STANDIN)/pyproject.toml $(VLLM_STANDIN)/requirements.py
	test -x $(VLLM_BIN)/python || $(PYTHON) -m venv .venv-vllm
	$(VLLM_BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt torch triton uv
	$(VLLM_BIN)/uv pip install --quiet --python $(VLLM_BIN)/python --no-deps vllm==0.35.0
	$(VLLM_BIN)/python $(VLLM_STANDIN)/requirements.py > .venv-vllm/requirements.txt
	$(VLLM_BIN)/uv pip install --quiet --python $(VLLM_BIN)/python pytest pytest-xdist \
		--requirement .venv-vllm/requirements.txt --editable . --editable $(VLLM_STANDIN)
	touch $@
