"""Small helpers for the objects that own buffers."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


def widened(tensor: Tensor, dim: int, size: int, fill: int = 0) -> Tensor:
    """The tensor itself if it has `size` entries along `dim`, or else a longer copy."""
    if tensor.shape[dim] >= size:
        return tensor
    shape = list(tensor.shape)
    shape[dim] = size
    wider = tensor.new_full(shape, fill)
    wider.narrow(dim, 0, tensor.shape[dim]).copy_(tensor)
    return wider


def on_device(values: Sequence[Any], device: torch.device, dtype: torch.dtype) -> Tensor:
    return sent(torch.tensor(values, dtype=dtype, device="cpu"), device)


def pinned_for(tensor: Tensor, device: torch.device) -> Tensor:
    """In pinned RAM, if a copy to or from that device needs it and some can still be pinned."""
    if device.type == "cuda":
        with suppress(RuntimeError):
            return tensor.pin_memory()
    return tensor


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """From RAM, without waiting: torch keeps the pinned copy until it has arrived. If nothing more
    can be pinned, it waits."""
    if device.type != "cuda" or not tensor.is_cpu:
        return tensor.to(device)
    staged = pinned_for(tensor, device)
    return staged.to(device, non_blocking=staged.is_pinned())


def fetched(tensor: Tensor) -> Tensor:
    """A copy in RAM, which the host may read only after `synchronize`. It does not wait, unless
    nothing more can be pinned."""
    if tensor.is_cuda:
        with suppress(RuntimeError):
            return tensor.to("cpu", non_blocking=True)
    return tensor.to("cpu", copy=True)


def tensor_bytes(*values: object) -> int:
    """The size of the distinct tensors among the values."""
    return sum({id(value): value.nbytes for value in values if isinstance(value, Tensor)}.values())


def working_on(device: torch.device) -> AbstractContextManager[Any]:
    """Launches go to the layer's own GPU, and the caller's grad mode and autocast do not apply."""
    kind = device.type
    elsewhere = kind == "cuda" and device.index != torch.cuda.current_device()
    casting = kind != "meta" and torch.is_autocast_enabled(kind)
    if not elsewhere and not casting:
        ready = torch.is_inference_mode_enabled() and not torch.is_grad_enabled()
        return nullcontext() if ready else torch.inference_mode()
    stack = ExitStack()
    stack.enter_context(torch.inference_mode())
    if elsewhere:
        stack.enter_context(torch.cuda.device(device))
    if casting:
        stack.enter_context(torch.autocast(kind, enabled=False))
    return stack


def synchronize(device: torch.device) -> None:
    """Waits for the device's kernels, which may still be writing pages to RAM."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def is_capturing(device: torch.device) -> bool:
    """Whether launches go into a CUDA graph, so that nothing may wait for the device."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def empty_host_cache() -> None:
    """Returns the pinned RAM that no tensor uses to the system."""
    if torch.cuda.is_available():
        # torch 2.11 has only the private name.
        (getattr(torch.accelerator, "empty_host_cache", None) or torch._C._host_emptyCache)()


def plain(tensor: Tensor) -> Tensor:
    """With its own values in memory, where kernels read them: a view can be lazily negated."""
    return tensor.resolve_neg() if tensor.is_neg() else tensor


def resized_totals(counters: Tensor, batch: int) -> Tensor:
    """Counters for another batch size, with the same sum over rows."""
    return widened(counters.sum(0, keepdim=True), 0, batch)
