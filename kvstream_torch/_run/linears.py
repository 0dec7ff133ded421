"""Faster linear layers for decoding on a CPU. They change the model, so own it first.

With one to a few dozen rows, torch's product runs well below the speed of RAM. Most checkpoints are
also stored as bfloat16, so in float32 half of what it reads is zeros.
"""

from functools import partial
from typing import TypeGuard

import torch
from torch import Tensor, nn

from ..kernels.cpu.linear import WIDTH, linear
from ..kernels.cpu.simd import has_feature
from ..kernels.notice import say

# With more rows, arithmetic sets the pace, and torch's product is as fast.
MOST_ROWS = {torch.float32: 32, torch.bfloat16: 12}


def speed_up_linears(model: nn.Module, spare_ram: float) -> None:
    """float32 weights that bfloat16 holds exactly get a copy in it, if the copies fit in
    `spare_ram` bytes. They change no result. The weights must not change afterwards."""
    layers = [each for each in model.modules() if _suits(each)]
    exact = {layer for layer in layers if _fits_bfloat16(layer.weight.detach())}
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
    return dtype in MOST_ROWS and device.type == "cpu" and has_feature("avx2")


def _suits(layer: nn.Module) -> TypeGuard[nn.Linear]:
    return (
        type(layer) is nn.Linear
        and "forward" not in vars(layer)  # accelerate's hooks
        and type(weight := layer.weight) is nn.Parameter  # not a quantised subclass
        and _has_kernel(weight.dtype, weight.device)
        and weight.is_contiguous()
        and weight.shape[1] % WIDTH == 0
    )


def _fits_bfloat16(weight: Tensor) -> bool:
    lower_halves = weight.view(torch.int16)[:, ::2].numpy()
    return weight.dtype == torch.float32 and not lower_halves.any()


def _forward(weight: Tensor, stored: Tensor, bias: Tensor | None, input: Tensor) -> Tensor:
    inputs = weight.shape[1]
    fits = input.dtype == weight.dtype and input.shape[-1] == inputs
    if not fits or input.numel() > MOST_ROWS[weight.dtype] * inputs:
        return nn.functional.linear(input, weight, bias)
    out = linear(input.float().contiguous(), stored)
    return (out if bias is None else out.add_(bias)).to(input.dtype)
