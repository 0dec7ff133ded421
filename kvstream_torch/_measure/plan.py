"""Will it fit? The memory that a job needs, and the settings with which it would."""

import math
from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import product
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedConfig

from .._base.options import MAX_SIZE, MIN_BUDGET, Options, parse_bytes, parse_size
from .._base.ram import available_ram
from .._hf.feeding import default_chunk
from .._stream.memory import planned_bytes
from .hardware import choose_device, choose_dtype
from .plan_model import Shapes, outline

_PREFILL_WORKSPACE = 160 * 2**20  # the most that reading the past takes, at any context
_USABLE_PERCENT = 95  # of a GPU; the driver and the allocator's gaps take the rest
_SMALLEST_CHUNK = 256
_SMALLER_FORMATS = ("int8", "k8v4", "q4")  # from the least loss
_FLAGS = {
    "resident": "--kv-resident",
    "prefill_chunk": "--prefill-chunk",
    "dtype": "--dtype",
    "format": "--kv",
}


@dataclass(frozen=True)
class CacheBytes:
    host_bytes: int
    device_bytes: int


@dataclass(frozen=True)
class Plan:
    fits: bool  # with the settings as they were given
    changes: dict[str, Any] | None  # the arguments with which it fits; None when none do
    flags: str | None  # the same, for the commands
    changes_output: bool  # whether those changes do
    longest_context: int  # that fits with the settings as they were given
    weights_bytes: int
    prefill_bytes: int  # an estimate of the peak
    cache: CacheBytes  # the streamed layers, as `stats()` would report them
    other_layers_bytes: int  # sliding windows and recurrent states, on the device
    device_bytes: int  # the total on the GPU; 0 without one
    ram_bytes: int  # the total in RAM
    device_limit: int | None  # the usable part of the GPU; None without one
    ram_limit: int | None  # None where the system does not say
    dtype: str
    prefill_chunk: int
    notes: list[str]


def plan(
    model_or_config: Any,
    context: int | str,
    batch: int | str = 1,
    device_memory: int | str | None = None,
    ram: int | str | None = None,
    *,
    dtype: str | torch.dtype | None = None,
    device: str | torch.device | None = None,
    prefill_chunk: int | str | None = None,
    **options: Any,
) -> Plan:
    """The memory that `batch` sequences of `context` tokens need under the cache's `options`.

    `device_memory` plans for a GPU of that size, such as "24g". Without it, the plan is for the
    memory that is free on `device`: the model's own, or for a config a GPU if there is one. `ram`
    defaults to what is free here, and `dtype` to the model's or the config's. `prefill_chunk` is
    the tokens that are read at once. Nothing is loaded or allocated.
    """
    context, batch = parse_size("context", context), parse_size("batch", batch)
    parsed = Options.parse(**options)
    is_config = isinstance(model_or_config, PreTrainedConfig)
    if not is_config and not hasattr(model_or_config, "config"):
        raise ValueError(
            f"plan takes a transformers model or config, not {type(model_or_config).__name__}; "
            "for a name, pass AutoConfig.from_pretrained(name)"
        )
    shapes = Shapes(outline(model_or_config) if is_config else model_or_config)
    place = choose_device(str(device or (shapes.model.device if shapes.loaded else "auto")))
    machine = _machine(shapes, place, device_memory, ram)
    if dtype is None:
        dtype = model_or_config.dtype or torch.get_default_dtype()
    if prefill_chunk is None:
        prefill_chunk = default_chunk(torch.device("cuda" if machine.gpu else "cpu"))
    job = _Job(
        shapes,
        machine,
        context,
        batch,
        choose_dtype(str(dtype).removeprefix("torch."), place),
        parse_size("prefill_chunk", prefill_chunk),
        parsed,
    )
    remedy = job if job.fits else _remedy(job)
    changes = None
    if remedy:
        changes = {name: v for name, v in remedy.settings.items() if v != job.settings[name]}
    return Plan(
        fits=job.fits,
        changes=changes,
        flags=None if changes is None else " ".join(f"{_FLAGS[k]} {v}" for k, v in changes.items()),
        changes_output=bool((changes or {}).keys() - {"resident"}),
        longest_context=_longest_context(job),
        weights_bytes=shapes.weights(job.dtype),
        prefill_bytes=job.prefill_bytes,
        cache=job.cache,
        other_layers_bytes=batch * shapes.other_layers(context, job.dtype),
        device_bytes=job.totals[0],
        ram_bytes=job.totals[1],
        device_limit=machine.device,
        ram_limit=machine.ram,
        dtype=job.settings["dtype"],
        prefill_chunk=job.chunk,
        notes=_notes(remedy or job),
    )


class _Machine(NamedTuple):
    device: int | None  # usable bytes; None when the model runs in RAM
    ram: int | None

    @property
    def gpu(self) -> bool:
        return self.device is not None


def _machine(shapes: Shapes, place: torch.device, device_memory: object, ram: object) -> _Machine:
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
        return _Machine(device, parse_bytes("ram", ram))
    free = available_ram() + (held if shapes.model.device.type == "cpu" else 0)
    return _Machine(device, int(free) if math.isfinite(free) else None)


@dataclass(frozen=True)
class _Job:
    shapes: Shapes
    machine: _Machine
    context: int
    batch: int
    dtype: torch.dtype
    chunk: int
    options: Options

    @property
    def settings(self) -> dict[str, Any]:
        return {
            "resident": self.options.resident,
            "prefill_chunk": self.chunk,
            "dtype": str(self.dtype).removeprefix("torch."),
            "format": self.options.format,
        }

    @property
    def cache(self) -> CacheBytes:
        host = device = 0
        rest = self.shapes.query_heads, self.dtype, self.batch, self.context
        for (heads, size, indexed), layers in Counter(self.shapes.streams).items():
            options = replace(self.options, selector=None) if indexed else self.options
            in_ram, on_device = _stream_bytes(options, heads, size, *rest, self.machine.gpu)
            host, device = host + layers * in_ram, device + layers * on_device
        return CacheBytes(host, device)

    @property
    def prefill_bytes(self) -> int:
        one = self.shapes.activations(min(self.chunk, self.context), self.context, self.dtype)
        return self.batch * one + _PREFILL_WORKSPACE

    @cached_property
    def totals(self) -> tuple[int, int]:
        """On the GPU, and in RAM."""
        cache, others = self.cache, self.batch * self.shapes.other_layers(self.context, self.dtype)
        device = self.shapes.weights(self.dtype) + self.prefill_bytes + cache.device_bytes + others
        return (device, cache.host_bytes) if self.machine.gpu else (0, device + cache.host_bytes)

    @property
    def fits(self) -> bool:
        pairs = zip(self.totals, self.machine, strict=True)
        return all(limit is None or needed <= limit for needed, limit in pairs)


_stream_bytes = lru_cache(256)(planned_bytes)  # a search asks for the same ones many times


def _remedy(job: _Job) -> _Job | None:
    """The variant that fits and loses least: a smaller pool loses nothing, a smaller chunk or
    dtype changes rounding, and a smaller format loses accuracy."""
    options = job.options
    page_bytes = {
        name: replace(options, format=name).layout(64).page_bytes
        for name in (options.format, *_SMALLER_FORMATS)
    }
    formats = [options.format]
    formats += [name for name, size in page_bytes.items() if size < page_bytes[options.format]]
    halved = job.dtype == torch.float32 and not job.shapes.loaded
    dtypes = [job.dtype, torch.bfloat16] if halved else [job.dtype]
    sizes = product(_halvings(job.chunk, _SMALLEST_CHUNK), _halvings(options.resident, MIN_BUDGET))
    # Once the chunk changes at all, a pool that holds the budget is worth a smaller chunk.
    ranked = sorted(sizes, key=lambda size: (size[0] < job.chunk, size[1] < options.limit))
    for format, dtype in product(formats, dtypes):
        variants = [
            replace(
                job, dtype=dtype, chunk=chunk, options=replace(options, format=format, resident=n)
            )
            for chunk, n in ranked
        ]
        if min(variants, key=lambda variant: (variant.chunk, variant.options.resident)).fits:
            return next(variant for variant in variants if variant.fits)
    return None


def _halvings(first: int, least: int) -> list[int]:
    powers = (1 << power for power in reversed(range((first - 1).bit_length())))
    return [first, *(size for size in powers if size >= least)]


def _longest_context(job: _Job) -> int:
    contexts = range(1, MAX_SIZE + 1)
    bound = job.context
    while bound < MAX_SIZE and replace(job, context=bound).fits:
        bound = min(4 * bound, MAX_SIZE)
    return bisect_left(contexts, True, hi=bound, key=lambda n: not replace(job, context=n).fits)


def _notes(job: _Job) -> list[str]:
    shapes, notes = job.shapes, []
    trained = getattr(shapes.config, "max_position_embeddings", None)
    if trained and job.context > trained:
        notes.append(f"the model's own context is {trained:,} tokens; the commands refuse more")
    if not shapes.streams:
        notes.append("no layer of this model is streamed, so the cache's options change nothing")
    elif job.options.resident < min(job.options.limit or job.context, job.context):
        notes.append("the pool is smaller than what a query attends to, so every step re-reads RAM")
    if bits := shapes.quantised_bits:
        notes.append(
            f"the weights are counted at {bits} bits; they take more if loading expands them"
        )
    return notes
