"""Checking the cost function against a warm-up, and choosing again where it fell short."""

import gc
import math
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import torch

from .._base.ram import available_ram, held_ram, is_out_of_memory, process_bytes
from .choose import grown, shrunk
from .cost import Job
from .remedy import shortfall

Engine = TypeVar("Engine")

_RETREAT = 1.25  # after a failed allocation, working memory is taken to be this much larger


def checked(job: Job, start: Callable[[Job], Engine], device: torch.device) -> tuple[Job, Engine]:
    """`start` builds what a job describes, runs a whole chunk and a decoding pass, and returns it.

    If that takes so much more than predicted that the sizes no longer fit, it is started again with
    smaller ones. The job that is returned may have lower limits than the one last started.
    """
    while True:
        try:
            engine, working = _measured(job, start, device)
        except Exception as error:
            if not is_out_of_memory(error) or math.isinf(job.machine.ram):
                raise
            failed = _buffers(job)
            while _buffers(job) == failed:
                job = _rechosen(job, _RETREAT)
        else:
            started, overrun = _buffers(job), working / (job.cost.prefill + job.cost.decoding)
            job = _rechosen(_with_ram_left(job), max(overrun, 1))
            if _buffers(job) == started:
                return job, engine
            del engine
        gc.collect()
        torch.cuda.empty_cache()


def _measured(job: Job, start: Callable[[Job], Engine], device: torch.device) -> tuple[Engine, int]:
    """What was started, and the bytes that its passes took beside its buffers."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device) + job.cost.pools + job.cost.other_layers
        return start(job), torch.cuda.max_memory_allocated(device) - before
    # In RAM, buffers and weights count only once they are touched, so see what came and went.
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    earlier = process_bytes("VmHWM") - process_bytes("VmRSS")
    return start(job), process_bytes("VmHWM") - process_bytes("VmRSS") - earlier


def _with_ram_left(job: Job) -> Job:
    """Loading the model and compiling its kernels take RAM that no prediction has."""
    cost = job.cost
    built = 0 if job.gpu else cost.weights + cost.weight_copy + cost.pools + cost.other_layers
    ram = min(job.machine.ram, available_ram() + held_ram() + built)
    return job.changed(machine=job.machine._replace(ram=ram))


def _rechosen(job: Job, overrun: float) -> Job:
    least = shrunk(job.changed(overrun=job.overrun * overrun))
    if not least.fits:
        raise MemoryError(f"by its warm-up, {shortfall(least)}")
    return grown(least)


def _buffers(job: Job) -> tuple[int, ...]:
    sizes = job.sizes
    return sizes.context, sizes.rows, sizes.chunk, sizes.resident, sizes.drafts
