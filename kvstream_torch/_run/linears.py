"""Faster linear layers for decoding in float32 on a CPU. They change the model, so own it first.

With one to a few dozen rows, torch's product runs well below the speed of RAM, and slows with
each row. Most checkpoints are also stored as bfloat16, so half of what it reads is zeros.
"""

from functools import partial
from typing import TypeGuard

import torch
from torch import Tensor, nn

from ..kernels.cpu.linear import WIDTH, linear
from ..kernels.cpu.simd import has_feature
from ..kernels.notice import say

MOST_ROWS = 32  # with more, arithmetic sets the pace, and torch's product is as fast


def speed_up_linears(model: nn.Module, spare_ram: float) -> None:
    """Weights that bfloat16 holds exactly get a copy in it, if the copies fit in `spare_ram` bytes.
    They change no result. The weights must not change afterwards."""
    layers = [each for each in model.modules() if _suits(each)]
    exact = {layer for layer in layers if _is_bfloat16(layer.weight.detach())}
    if (needed := sum(2 * layer.weight.numel() for layer in exact)) > spare_ram and exact:
        size = f"{needed / 2**20:,.0f} MiB"
        say(f"note: decoding is slower, since no RAM is left for a copy of the weights ({size})")
        exact = set()
    for layer in layers:
        weight = layer.weight.detach()
        stored = weight.bfloat16() if layer in exact else weight
        layer.forward = partial(_forward, weight, stored, layer.bias)  # type: ignore[method-assign]


def warm_up_linears(dtype: torch.dtype, device: torch.device) -> None:
    """Compiles the kernel, if such a model would use it."""
    if _has_kernel(dtype, device):
        linear(torch.zeros(1, WIDTH), torch.zeros(1, WIDTH))


def _has_kernel(dtype: torch.dtype, device: torch.device) -> bool:
    return dtype == torch.float32 and device.type == "cpu" and has_feature("avx2")


def _suits(layer: nn.Module) -> TypeGuard[nn.Linear]:
    return (
        type(layer) is nn.Linear
        and "forward" not in vars(layer)  # accelerate's hooks
        and type(weight := layer.weight) is nn.Parameter  # not a quantised subclass
        and _has_kernel(weight.dtype, weight.device)
        and weight.is_contiguous()
        and weight.shape[1] % WIDTH == 0
    )


def _is_bfloat16(weight: Tensor) -> bool:
    return not weight.view(torch.int16)[:, ::2].numpy().any()  # the lower halves


def _forward(weight: Tensor, stored: Tensor, bias: Tensor | None, input: Tensor) -> Tensor:
    inputs = weight.shape[1]
    fits = input.dtype == torch.float32 and input.shape[-1] == inputs
    if not fits or input.numel() > MOST_ROWS * inputs:
        return nn.functional.linear(input, weight, bias)
    out = linear(input.contiguous(), stored)
    return out if bias is None else out.add_(bias)
