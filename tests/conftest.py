import os
import signal

if os.environ.get("PYTEST_XDIST_WORKER"):
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # workers' threads would fight over the cores

import pytest
import torch

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield
