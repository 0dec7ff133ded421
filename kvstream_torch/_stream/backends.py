"""Which kernels serve a device."""

import os
import warnings
from importlib.util import find_spec

import torch

from .._base.options import Options
from ..kernels.backend import Kernels, load_kernels
from ..kernels.layout import Layout
from ..kernels.policy import POLICIES
from ..kernels.support import check_support


def kernels_for(options: Options, layout: Layout, device: torch.device) -> Kernels:
    """On the meta device nothing runs, and buffers are only measured."""
    backend = "reference" if device.type == "meta" else choose_backend(options.backend, device)
    check_support(backend, layout, POLICIES[options.evict])
    return load_kernels(backend)


def choose_backend(backend: str, device: torch.device) -> str:
    has_triton = find_spec("triton") is not None
    if backend == "auto":
        if device.type == "cpu":
            return "cpu"
        if device.type != "cuda":
            warnings.warn(
                f"kvstream has no tuned kernels for device {device.type}, so it runs its slow "
                "PyTorch reference; pass backend='reference' to silence this",
                stacklevel=2,
            )
            return "reference"
        backend = "triton"
    if backend == "cpu" and device.type != "cpu":
        raise ValueError(f"backend 'cpu' cannot serve device {device}; use backend='auto'")
    if backend == "triton":
        if not has_triton:
            raise ValueError("backend 'triton' needs Triton; install it or use backend='reference'")
        if device.type == "cuda" and torch.cuda.is_available():
            from ..kernels.triton.launch import start_driver  # Triton is slow to import

            start_driver()
        if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
            raise ValueError(
                f"backend 'triton' cannot serve device {device}; use backend='auto', or set "
                "TRITON_INTERPRET=1 before Python starts"
            )
    return backend
