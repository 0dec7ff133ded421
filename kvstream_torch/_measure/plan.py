"""Will it fit? The memory that a job needs, and the settings with which it would."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import PreTrainedConfig

from .._base.options import REUSE_DEVICE, Options, parse_bytes, parse_size
from .._base.ram import available_ram
from .._hf.feeding import default_chunk
from .hardware import choose_device, choose_dtype
from .plan_model import Shapes, outline
from .plan_recurrent import fusing_package
from .plan_workload import (
    CacheBytes,
    Machine,
    Workload,
    capacity,
    longest_context,
    most_rows,
    remedy,
)

_USABLE_PERCENT = 95  # of a GPU; the driver and the allocator's gaps take the rest
_SMALL_BITS = 4
_KEPT_MARGIN = 1.05  # for windows, tables and pinned chunks that are not full
_FLAGS = {
    "resident": "--kv-resident",
    "reuse_device": "--reuse-device",
    "prefill_chunk": "--prefill-chunk",
    "dtype": "--dtype",
    "format": "--kv",
}


@dataclass(frozen=True)
class MemoryPlan:
    fits: bool  # in memory, with the settings as they were given
    changes: dict[str, Any] | None  # the arguments with which it fits; None when none do
    flags: str | None  # the same, for the commands
    changes_output: bool  # whether those changes do
    longest_context: int  # that fits with the settings as they were given
    trained_context: int | None  # what the model is made for, where its config says
    most_parallel: int  # of the requests that were asked for, how many can run at once
    capacity: int  # the most tokens that those asked for can hold between them
    weights_bytes: int
    weights_fit: bool  # by themselves
    prefill_bytes: int  # an estimate of the peak
    cache: CacheBytes  # the streamed layers, as `stats()` would report them
    other_layers_bytes: int  # sliding windows and recurrent states, on the device
    kept_device_bytes: int  # the most that prompts which are kept for reuse hold on a GPU
    device_bytes: int  # the total on the GPU; 0 without one
    ram_bytes: int  # the total in RAM
    device_limit: int | None  # the usable part of the GPU; None without one
    ram_limit: int | None  # None where the system does not say
    dtype: str
    prefill_chunk: int
    notes: list[str]
    four_bit: "MemoryPlan | None"  # for a 4-bit checkpoint, where the weights are the obstacle


def plan(
    model_or_config: Any,
    context: int | str,
    batch: int | str = 1,
    device_memory: int | str | None = None,
    ram: int | str | None = None,
    *,
    parallel: int | str = 1,
    reuse_ram: int | str = "4g",
    reuse_device: int | str = REUSE_DEVICE,
    dtype: str | torch.dtype | None = None,
    device: str | torch.device | None = None,
    prefill_chunk: int | str | None = None,
    **options: Any,
) -> MemoryPlan:
    """The memory that `batch` sequences of `context` tokens need under the cache's `options`.

    `device_memory` plans for a GPU of that size, such as "24g". Without it, the plan is for the
    memory that is free on `device`: the model's own, or for a config a GPU if there is one. `ram`
    defaults to what is free here. `dtype` defaults to the model's or the config's, or else to the
    one that the commands would pick. `prefill_chunk` is the tokens that are read at once.

    `parallel` is how many requests a server runs at once. Each has its own pools, and they share
    the memory for tokens. `reuse_ram` and `reuse_device` are those of `enable`; with
    `reuse_ram=0` no prompt is kept. Nothing is loaded or allocated.
    """
    context, batch = parse_size("context", context), parse_size("batch", batch)
    rows, parsed = max(parse_size("parallel", parallel), batch), Options.parse(**options)
    kept = parse_bytes("reuse_ram", reuse_ram), parse_bytes("reuse_device", reuse_device)
    is_config = isinstance(model_or_config, PreTrainedConfig)
    if not is_config and not hasattr(model_or_config, "config"):
        raise ValueError(
            f"plan takes a transformers model or config, not {type(model_or_config).__name__}; "
            "for a name, pass AutoConfig.from_pretrained(name)"
        )
    shapes = Shapes(outline(model_or_config) if is_config else model_or_config)
    place = choose_device(str(device or (shapes.model.device if shapes.loaded else "auto")))
    machine = _machine(shapes, place, device_memory, ram)
    named = str(dtype or model_or_config.dtype or "auto").removeprefix("torch.")
    if named.strip().lower() == "auto" and machine.gpu and place.type == "cpu":
        named = "bfloat16"  # the GPU is not here to be asked
    if prefill_chunk is None:
        prefill_chunk = default_chunk(torch.device("cuda" if machine.gpu else "cpu"))
    chunk = parse_size("prefill_chunk", prefill_chunk)
    chosen = choose_dtype(named, place)
    return _planned(Workload(shapes, machine, context, batch, rows, chosen, chunk, parsed, *kept))


def _planned(job: Workload) -> MemoryPlan:
    changes = None
    if fitting := remedy(job):
        changes = {name: v for name, v in fitting.settings.items() if v != job.settings[name]}
    return MemoryPlan(
        fits=job.fits,
        changes=changes,
        flags=None if changes is None else " ".join(f"{_FLAGS[k]} {v}" for k, v in changes.items()),
        changes_output=bool((changes or {}).keys() - {"resident", "reuse_device"}),
        longest_context=longest_context(job),
        trained_context=job.shapes.trained_context,
        most_parallel=most_rows(job),
        capacity=capacity(job),
        weights_bytes=job.weights_bytes,
        weights_fit=job.weights_fit,
        prefill_bytes=job.prefill_bytes,
        cache=job.cache,
        other_layers_bytes=job.other_layers_bytes,
        kept_device_bytes=job.kept_device_bytes,
        device_bytes=job.totals[0],
        ram_bytes=job.totals[1],
        device_limit=job.machine.device,
        ram_limit=job.machine.ram,
        dtype=job.settings["dtype"],
        prefill_chunk=job.chunk,
        notes=_notes(fitting or job),
        four_bit=None if fitting else _with_four_bits(job),
    )


def _with_four_bits(job: Workload) -> MemoryPlan | None:
    """Nothing, unless the weights do not fit, or smaller ones would let the job fit."""
    small = replace(job, bits=_SMALL_BITS)
    if small.weights_bytes >= job.weights_bytes:
        return None
    result = _planned(small)
    return result if result.changes is not None or not job.weights_fit else None


def _machine(shapes: Shapes, place: torch.device, device_memory: object, ram: object) -> Machine:
    """The weights of a loaded model are counted as needed, so their memory counts as free."""
    held = shapes.weights(shapes.model.dtype) if shapes.loaded else 0
    held_here = held if shapes.model.device.type == place.type else 0
    device = None
    if device_memory is not None:
        device = parse_bytes("device_memory", device_memory) * _USABLE_PERCENT // 100
    elif place.type == "cuda":
        cached = torch.cuda.memory_reserved(place) - torch.cuda.memory_allocated(place)
        device = (torch.cuda.mem_get_info(place)[0] + cached + held_here) * _USABLE_PERCENT // 100
    if ram is not None:
        return Machine(device, parse_bytes("ram", ram))
    free = available_ram() + (held if shapes.model.device.type == "cpu" else 0)
    return Machine(device, int(free) if math.isfinite(free) else None)


def _notes(job: Workload) -> list[str]:
    shapes, notes = job.shapes, []
    if shapes.positions and job.context > shapes.positions:
        notes.append(f"the model has only {shapes.positions:,} positions, and cannot run past them")
    elif shapes.trained_context and job.context > shapes.trained_context:
        notes.append(
            f"the model is trained for {shapes.trained_context:,} tokens, and may answer poorly "
            "past them; the commands go further only when they are given --context"
        )
    if not shapes.streams:
        notes.append("no layer of this model is streamed, so the cache's options change nothing")
    elif job.options.resident < min(job.options.limit or job.context, job.context):
        notes.append("the pool is smaller than what a query attends to, so every step re-reads RAM")
    if bits := job.bits or shapes.quantised_bits:
        notes.append(
            f"the weights are counted at {bits} bits; they take more if loading expands them"
        )
    if (scratch := shapes.mixer_scratch(job.dtype, job.machine.gpu)) is None:
        notes.append("the scratch of the recurrent layers could not be measured, and is left out")
    elif job.machine.gpu and scratch.later_block_bytes:
        package = fusing_package(shapes.mixers[0])
        notes.append(f"the prefill is counted without {package}, whose kernels take less memory")
    if 0 < job.reuse_ram < job.kept_prompt_bytes:
        notes.append(
            "to keep a prompt of this length in RAM for its next question, raise --reuse-ram to "
            f"{math.ceil(_KEPT_MARGIN * job.kept_prompt_bytes / 2**30)}g"
        )
    return notes
