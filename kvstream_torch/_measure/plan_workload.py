"""A job on a machine: the bytes that it needs, and the searches for a variant that fits."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import product
from typing import Any, NamedTuple

import torch

from .._base.options import MAX_SIZE, MIN_BUDGET, Options
from .._stream.memory import planned_bytes
from .._stream.warm_up import AttentionShape
from ..kernels.layout import sealed_groups
from .plan_model import Shapes

_PREFILL_WORKSPACE = 160 * 2**20  # the most that reading the past takes, at any context
_SMALLEST_CHUNK = 256
_SMALLER_FORMATS = ("int8", "k8v4", "q4")  # from the least loss

_planned_bytes = lru_cache(256)(planned_bytes)  # a search asks for the same ones many times


@dataclass(frozen=True)
class CacheBytes:
    host_bytes: int
    device_bytes: int


class Machine(NamedTuple):
    device: int | None  # usable bytes; None when the model runs in RAM
    ram: int | None

    @property
    def gpu(self) -> bool:
        return self.device is not None


@dataclass(frozen=True)
class Workload:
    shapes: Shapes
    machine: Machine
    context: int
    batch: int  # sequences of `context` tokens
    rows: int  # places for a sequence, each with its own pools; at least `batch`
    dtype: torch.dtype
    chunk: int
    options: Options
    reuse_ram: int  # the limits on prompts that are kept for reuse
    reuse_device: int
    bits: int | None = None  # to a weight, for another checkpoint of the same model
    spare: int = 0  # tokens that the rows hold between them, beyond the batch's

    @property
    def settings(self) -> dict[str, Any]:
        """What a remedy may change, as arguments of `plan`."""
        return {
            "resident": self.options.resident,
            "reuse_device": self.reuse_device,
            "prefill_chunk": self.chunk,
            "dtype": str(self.dtype).removeprefix("torch."),
            "format": self.options.format,
        }

    @property
    def weights_bytes(self) -> int:
        return self.shapes.weights(self.dtype, self.bits)

    @property
    def cache(self) -> CacheBytes:
        host = device = 0
        for shape, layers in Counter(self.shapes.streams).items():
            in_ram, on_device = self._layer_bytes(shape)
            host, device = host + layers * in_ram, device + layers * on_device
        return CacheBytes(host, device)

    def _layer_bytes(self, shape: AttentionShape) -> tuple[int, int]:
        options = shape.options(self.options)
        layer = options, shape.kv_heads, shape.head_dim, shape.query_heads, self.dtype
        rest = self.context, self.machine.gpu, shape.latent
        host, device = _planned_bytes(*layer, self.batch, *rest)
        if self.rows == self.batch:
            return host, device
        # Every row has its pools and tables, but pages and their digests exist only where held.
        layout, full_row = shape.layout(self.options), sealed_groups(self.context)
        spare = shape.kv_heads * sealed_groups(self.spare)
        absent = shape.kv_heads * (self.rows - self.batch) * full_row - spare
        device = _planned_bytes(*layer, self.rows, *rest)[1]
        host += spare * layout.group_pages * layout.page_bytes
        return host, device - absent * layout.digest_bytes

    @property
    def prefill_bytes(self) -> int:
        chunk = min(self.chunk, self.context)
        one = self.shapes.activations(chunk, self.context, self.dtype, self.machine.gpu)
        return self.batch * one + _PREFILL_WORKSPACE

    @property
    def other_layers_bytes(self) -> int:
        return self.rows * self.shapes.other_layers(self.context, self.dtype)

    @property
    def kept_device_bytes(self) -> int:
        """On a GPU, the sketches of recent prompts stay there, and count towards both limits."""
        return min(self.reuse_device, self.reuse_ram) if self.machine.gpu else 0

    @property
    def kept_prompt_bytes(self) -> int:
        """The pages and sketches of one whole sequence, which is most of what keeping it takes."""
        total = 0
        for shape in self.shapes.streams:
            layout = shape.layout(self.options)
            total += shape.kv_heads * (layout.group_pages * layout.page_bytes + layout.digest_bytes)
        return total * sealed_groups(self.context)

    @cached_property
    def totals(self) -> tuple[int, int]:
        """On the GPU, and in RAM."""
        cache = self.cache
        device = self.weights_bytes + self.prefill_bytes + self.other_layers_bytes
        device += cache.device_bytes + self.kept_device_bytes
        return (device, cache.host_bytes) if self.machine.gpu else (0, device + cache.host_bytes)

    @property
    def weights_fit(self) -> bool:
        limit = self.machine.device if self.machine.gpu else self.machine.ram
        return limit is None or self.weights_bytes <= limit

    @property
    def fits(self) -> bool:
        pairs = zip(self.totals, self.machine, strict=True)
        return all(limit is None or needed <= limit for needed, limit in pairs)


def remedy(job: Workload) -> Workload | None:
    """The variant that fits and loses least: a smaller pool loses nothing, nor does keeping
    prompts off the GPU. A smaller chunk or dtype changes rounding, and a smaller format loses
    accuracy."""
    if job.fits:
        return job
    options = job.options
    page_bytes = {
        name: replace(options, format=name).layout(64).page_bytes
        for name in (options.format, *_SMALLER_FORMATS)
    }
    formats = [options.format]
    formats += [name for name, size in page_bytes.items() if size < page_bytes[options.format]]
    halved = job.dtype == torch.float32 and not job.shapes.loaded
    dtypes = [job.dtype, torch.bfloat16] if halved else [job.dtype]
    kept = [job.reuse_device, 0] if job.kept_device_bytes else [job.reuse_device]
    chunks, pools = _halvings(job.chunk, _SMALLEST_CHUNK), _halvings(options.resident, MIN_BUDGET)
    # Once the chunk changes at all, a pool that holds the budget is worth a smaller chunk.
    ranked = sorted(
        product(kept, chunks, pools),
        key=lambda sizes: (sizes[1] < job.chunk, sizes[2] < options.limit),
    )
    for format, dtype in product(formats, dtypes):
        base = replace(job, dtype=dtype, options=replace(options, format=format))
        if _resized(base, kept[-1], chunks[-1], pools[-1]).fits:
            variants = (_resized(base, *sizes) for sizes in ranked)
            return next(variant for variant in variants if variant.fits)
    return None


def _resized(job: Workload, reuse_device: int, chunk: int, resident: int) -> Workload:
    options = replace(job.options, resident=resident)
    return replace(job, reuse_device=reuse_device, chunk=chunk, options=options)


def longest_context(job: Workload) -> int:
    bound = job.context
    while bound < MAX_SIZE and replace(job, context=bound).fits:
        bound = min(4 * bound, MAX_SIZE)
    return _most(bound, lambda tokens: replace(job, context=tokens).fits)


def capacity(job: Workload) -> int:
    """The most tokens that the rows can hold between them; 0 if the job does not fit."""
    if not job.fits:
        return 0
    empty = (job.rows - job.batch) * job.context
    return job.batch * job.context + _most(empty, lambda tokens: replace(job, spare=tokens).fits)


def most_rows(job: Workload) -> int:
    """The most of the job's rows that fit; 0 if not even its batch does."""
    if not replace(job, rows=job.batch).fits:
        return 0
    return job.batch + _most(job.rows - job.batch, lambda n: replace(job, rows=job.batch + n).fits)


def _most(bound: int, fits: Callable[[int], bool]) -> int:
    return bisect_left(range(1, bound + 1), True, key=lambda tokens: not fits(tokens))


def _halvings(first: int, least: int) -> list[int]:
    powers = (1 << power for power in reversed(range((first - 1).bit_length())))
    return [first, *(size for size in powers if size >= least)]
