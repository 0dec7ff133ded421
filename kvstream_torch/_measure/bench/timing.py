"""Contenders take turns, a step each, so that a noisy machine slows them alike."""

import random
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..._base.ram import available_ram
from ..._base.tensors import synchronize

WARM_UP = 3  # steps that load kernels, compile and fill the pool


class SkippedError(Exception):
    """This cache cannot run here; the message says why."""


CANNOT_RUN = (SkippedError, MemoryError, torch.OutOfMemoryError)


def reason(error: BaseException) -> str:
    return str(error).split(". ")[0]


def timed(work: Callable[[], object], device: torch.device) -> float:
    synchronize(device)
    start = time.perf_counter()
    work()
    synchronize(device)
    return time.perf_counter() - start


def take_turns(
    steps: Mapping[str, Callable[[], object]], turns: int, device: torch.device
) -> dict[str, list[float]]:
    """The seconds of each turn."""
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    rng = random.Random(0)
    for _ in range(turns):
        for name in rng.sample(list(steps), len(steps)):  # who went before matters too
            seconds[name].append(timed(steps[name], device))
    return seconds


def check_room(size: float, device: torch.device) -> None:
    free = available_ram()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free = torch.cuda.mem_get_info(device)[0]
    if size > 0.8 * free:  # the rest is for a step's own tensors
        raise SkippedError(f"it needs {size / 2**30:.1f} GiB, and {free / 2**30:.1f} is free")


def growing_attention(device: torch.device) -> AbstractContextManager[object]:
    """For peers whose keys grow: cuDNN, which PyTorch may prefer, plans anew for each length."""
    others = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    return sdpa_kernel(others) if device.type == "cuda" else nullcontext()
