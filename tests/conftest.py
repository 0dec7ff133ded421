import gc
import os
import signal
from importlib.util import find_spec

if os.environ.get("PYTEST_XDIST_WORKER"):
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # workers' threads would fight over the cores

import pytest
import torch

pytest_plugins = ["tests.simulated_gpu.plugin"]

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    if find_spec("triton") and not find_spec("vllm"):  # there tests/vllm/standin does it
        from tests import quick_interpreter

        quick_interpreter.install()


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks through all of torch and transformers


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield
