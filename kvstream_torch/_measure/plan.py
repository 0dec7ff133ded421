"""Will it fit? The sizes that would be chosen for a job, and the memory that it then needs."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedConfig

from .._base.advice import flag, setting, shown_bytes
from .._base.options import Options, parse_bytes, parse_size
from .._memory.choose import grown, least_job
from .._memory.cost import Job
from .._memory.growth import NO_LIMIT
from .._memory.machine import USABLE, Machine
from .._memory.recurrent import fusing_package
from .._memory.remedy import LOSSLESS, lacking, longest_context, most_rows, remedy, with_four_bits
from .._memory.shapes import Shapes, outline
from .._memory.weights import Weights
from .hardware import choose_device, choose_dtype

_ARGUMENTS = {"chunk": "prefill_chunk", "rows": "parallel"}  # where `plan` names a size otherwise


@dataclass(frozen=True)
class CacheBytes:
    host_bytes: int
    device_bytes: int


@dataclass(frozen=True)
class MemoryPlan:
    fits: bool  # with the settings that were given, and the others chosen
    summary: str  # what was chosen, or what is lacking
    changes: dict[str, Any] | None  # the arguments with which it fits; None when none do
    flags: str | None  # the same, for the commands
    changes_output: bool  # whether those changes do
    context: int
    most_parallel: int  # requests that can run at once, up to those that were asked for
    capacity: int  # the most tokens that they can hold between them
    prefill_chunk: int
    resident: int
    reuse_ram: int
    reuse_device: int
    dtype: str
    longest_context: int  # that fits with the settings that were given
    trained_context: int | None  # what the model is made for, where its config says
    weights_bytes: int
    weights_fit: bool  # by themselves
    weight_copy_bytes: int  # that the commands make on a CPU, to decode faster
    prefill_bytes: int  # an estimate of the peak of one chunk and one decoding pass
    cache: CacheBytes  # the streamed layers, as `stats()` would report them
    others: CacheBytes  # room for the tokens of further requests
    other_layers_bytes: int  # sliding windows and recurrent states, on the device
    checkpoint_bytes: int  # copies of those in RAM, from which a kept prompt resumes
    kept_device_bytes: int  # the most that kept prompts hold on a GPU
    device_bytes: int  # the total on the GPU; 0 without one
    ram_bytes: int  # the total in RAM
    device_limit: int | None  # the usable part of the GPU; None without one
    ram_limit: int | None  # None where the system does not say
    notes: list[str]
    four_bit: "MemoryPlan | None"  # for a 4-bit checkpoint, where the weights are the obstacle


def plan(
    model_or_config: Any,
    context: int | str | None = None,
    batch: int | str = 1,
    device_memory: int | str | None = None,
    ram: int | str | None = None,
    *,
    parallel: int | str | None = None,
    reuse_ram: int | str | None = None,
    reuse_device: int | str | None = None,
    dtype: str | torch.dtype | None = None,
    device: str | torch.device | None = None,
    prefill_chunk: int | str | None = None,
    bits: int | str | None = None,
    **options: Any,
) -> MemoryPlan:
    """The memory that `batch` sequences of `context` tokens need under the cache's `options`.

    Sizes that are None are chosen, as `kvstream serve` chooses them. `device_memory` plans for a
    GPU of that size, such as "24g". Without it, the plan is for the memory that is free on
    `device`: the model's own, or for a config a GPU if there is one. `ram` defaults to what is free
    here. `dtype` defaults to the model's or the config's, or else to the one that the commands
    would pick. `bits` plans for a checkpoint with so many bits to a weight. Nothing is loaded.
    """
    is_config = isinstance(model_or_config, PreTrainedConfig)
    if not is_config and not hasattr(model_or_config, "config"):
        raise ValueError(
            f"plan takes a transformers model or config, not {type(model_or_config).__name__}; "
            "for a name, pass AutoConfig.from_pretrained(name)"
        )
    model = outline(model_or_config) if is_config else model_or_config
    own = Weights(model)
    place = choose_device(str(device or (model.device if own.loaded else "auto")))
    elsewhere = device_memory is not None and place.type == "cpu"
    named = str(dtype or model_or_config.dtype or "auto").removeprefix("torch.")
    if elsewhere and named.strip().lower() == "auto":
        named = "bfloat16"  # the GPU is not here to be asked
    is_there = own.loaded and model.device.type == place.type
    machine = Machine.here(model, place, own.bytes(model.dtype) if is_there else 0)
    if device_memory is not None:
        machine = machine._replace(device=int(USABLE * parse_bytes("device_memory", device_memory)))
    if ram is not None:
        machine = machine._replace(ram=parse_bytes("ram", ram))
    weights = Weights(model, None if bits is None else parse_size("bits", bits, most=8), elsewhere)
    sizes = {"context": context, "batch": batch, "rows": parallel, "chunk": prefill_chunk}
    sizes |= {"resident": options.pop("resident", None)}
    sizes |= {"reuse_ram": reuse_ram, "reuse_device": reuse_device}
    job = Shapes(model), weights, machine, choose_dtype(named, place), Options.parse(**options)
    return _planned(least_job(*job, sizes, copies_weights=not weights.loaded))


def _planned(least: Job) -> MemoryPlan:
    changes, job = remedy(least), grown(least) if least.fits else least
    sizes, alone, (device_bytes, ram_bytes) = job.sizes, job.changed(spare=0), job.totals
    cost = alone.cost
    small = with_four_bits(least) if changes is None else None
    helps = small and (not job.weights_fit or remedy(small) is not None)
    return MemoryPlan(
        fits=job.fits,
        summary=job.summary if job.fits else lacking(job),
        changes=changes and {_ARGUMENTS.get(name, name): v for name, v in changes.items()},
        flags=None if changes is None else " ".join(f"{flag(k)} {v}" for k, v in changes.items()),
        changes_output=bool((changes or {}).keys() - LOSSLESS),
        context=sizes.context,
        most_parallel=most_rows(alone),
        capacity=sizes.capacity if job.fits else 0,
        prefill_chunk=sizes.chunk,
        resident=sizes.resident,
        reuse_ram=sizes.reuse_ram if sizes.reuse_ram < NO_LIMIT else 0,
        reuse_device=sizes.reuse_device,
        dtype=str(job.dtype).removeprefix("torch."),
        longest_context=longest_context(least),
        trained_context=job.shapes.trained_context,
        weights_bytes=cost.weights,
        weights_fit=job.weights_fit,
        weight_copy_bytes=cost.weight_copy,
        prefill_bytes=cost.prefill + cost.decoding,
        cache=CacheBytes(cost.pages + cost.slack, cost.pools + cost.sketches),
        others=CacheBytes(job.cost.in_ram - cost.in_ram, job.cost.on_device - cost.on_device),
        other_layers_bytes=cost.other_layers,
        checkpoint_bytes=cost.checkpoints,
        kept_device_bytes=cost.kept_sketches,
        device_bytes=device_bytes,
        ram_bytes=ram_bytes,
        device_limit=job.machine.device,
        ram_limit=int(job.machine.ram) if math.isfinite(job.machine.ram) else None,
        notes=_notes(job),
        four_bit=_planned(small) if small and helps else None,
    )


def _notes(job: Job) -> list[str]:
    shapes, weights, sizes, notes = job.shapes, job.weights, job.sizes, []
    if shapes.positions and sizes.context > shapes.positions:
        notes.append(f"the model has only {shapes.positions:,} positions, and cannot run past them")
    elif shapes.trained_context and sizes.context > shapes.trained_context:
        notes.append(
            f"the model is trained for {shapes.trained_context:,} tokens, and may answer poorly "
            "past them"
        )
    if not shapes.streams:
        notes.append("no layer of this model is streamed, so the cache's options change nothing")
    elif sizes.resident < min(job.options.limit or sizes.context, sizes.context):
        notes.append("the pool is smaller than what a query attends to, so every step re-reads RAM")
    if weights.expanded:
        notes.append(
            f"transformers has no kernel for {weights.method} here, and expands the weights"
        )
    elif weights.bits and not weights.loaded:
        notes.append(f"the weights are counted at {weights.bits} bits, and half a bit for scales")
    if (scratch := shapes.mixer_scratch(job.dtype, job.gpu)) is None:
        notes.append("the scratch of the recurrent layers could not be measured, and is left out")
    elif job.gpu and scratch.later_block_bytes:
        package = fusing_package(shapes.mixers[0])
        notes.append(f"the prefill is counted without {package}, whose kernels take less memory")
    if 0 < sizes.reuse_ram < job.kept_prompt_bytes:
        notes.append(
            f"a prompt of this length takes {shown_bytes(job.kept_prompt_bytes)} to keep for its "
            f"next question, which is more than {setting('reuse_ram')}"
        )
    return notes
