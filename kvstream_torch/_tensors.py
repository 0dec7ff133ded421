"""Small helpers for the objects that own buffers."""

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


def reordered(tensor: Tensor, rows: Tensor) -> Tensor:
    """`tensor[rows]`, in place where the shape allows it, so that a CUDA graph stays valid."""
    return tensor.copy_(tensor[rows]) if len(rows) == len(tensor) else tensor[rows]


def tensor_bytes(*values: object) -> int:
    """The size of the distinct tensors among the values."""
    return sum({id(value): value.nbytes for value in values if isinstance(value, Tensor)}.values())


def synchronize(device: torch.device) -> None:
    """Waits for the device's kernels, which may still be writing pages to RAM."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def resized_totals(counters: Tensor, batch: int) -> Tensor:
    """Counters for another batch size, with the same sum over rows."""
    return widened(counters.sum(0, keepdim=True), 0, batch)
