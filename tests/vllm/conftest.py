"""These tests need vLLM, which has an environment of its own: run `make test-vllm`."""

import os
from importlib.util import find_spec
from pathlib import Path

import torch

if not find_spec("vllm"):
    # That one skips by itself, so that `make gpu-check` says why.
    found = (path.name for path in Path(__file__).parent.glob("test_*.py"))
    collect_ignore = [name for name in found if name != "test_beside_stock.py"]
else:
    if not torch.cuda.is_available():
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or vLLM turns Triton off
    os.environ |= {
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        # Nothing leaves this machine, and nothing listens beyond it.
        "DO_NOT_TRACK": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
