"""Choosing the sizes that the user did not give, from the memory at hand."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .._base.options import Options, parse_bytes, parse_size
from ..kernels.layout import GROUP, round_up
from .cost import Job, Sizes
from .growth import (
    FEW_ROWS,
    LEAST_CHUNK,
    MOST_ROWS,
    NO_LIMIT,
    RAM_SHARE,
    doublings,
    largest,
    pool_sizes,
)
from .machine import Machine
from .remedy import shortfall
from .shapes import Shapes
from .weights import Weights

_LEAST_CONTEXT = 256
_ANY_CONTEXT = 2**20  # for a model whose config states none
_CPU_CHUNK, _GPU_CHUNK = 1024, 8192  # a CPU gains nothing from more, and a GPU idles on fewer
# Each chunk crosses the bus and unpacks quantised weights anew, so a few rows and a fair chunk both
# come before more of either.
_FAIR_CHUNK = 2048
_MORE_SKETCHES = [0, *doublings(2**24, 2**29)]  # bytes of kept prompts on a GPU, beside the newest
_LEAST_REUSE_RAM = 2**32
_IN_BYTES = ("ram", "reuse_ram", "reuse_device")


def choose(
    model: Any,
    options: Options,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    drafts: bool = True,
    copies_weights: bool = False,
    **sizes: int | str | None,
) -> Job:
    """The job on this machine, with every size filled in. Raises MemoryError if none fits.

    `sizes` are context, rows, chunk, resident, ram, reuse_ram and reuse_device; those that are None
    or missing are chosen. A model on the meta device needs the `dtype` and `device` that it will
    have. `drafts` and `copies_weights`, to speed up linear layers, are wishes: the job's sizes say
    whether there is room for them.
    """
    weights, dtype = Weights(model), dtype or model.dtype
    held = weights.bytes(dtype) if weights.loaded else 0
    machine = Machine.here(model, device or model.device, held).agreed(model, held)
    wishes = {"drafts": drafts, "copies_weights": copies_weights}
    job = least_job(Shapes(model), weights, machine, dtype, options, sizes, **wishes)
    if not job.fits:
        raise MemoryError(shortfall(job))
    return grown(job)


def least_job(
    shapes: Shapes,
    weights: Weights,
    machine: Machine,
    dtype: torch.dtype,
    options: Options,
    sizes: Mapping[str, int | str | None],
    drafts: bool = True,
    copies_weights: bool = False,
) -> Job:
    """With the given sizes, and the least of the others."""
    given = {
        name: (parse_bytes if name in _IN_BYTES else parse_size)(name, value)
        for name, value in sizes.items()
        if value is not None
    }
    if "resident" in given:
        given["resident"] = round_up(given["resident"], options.page)
    if "rows" in given:
        given["rows"] = max(given["rows"], given.get("batch", 1))
    if not drafts:
        given["drafts"] = False
    if not (copies_weights and machine.device is None and dtype == torch.float32):
        given["copies_weights"] = False
    blank = Job(shapes, weights, machine, dtype, options, Sizes(), frozenset(given))
    return shrunk(blank.changed(**given))


def shrunk(job: Job) -> Job:
    least = {
        "context": min(_LEAST_CONTEXT, job.shapes.trained_context or _ANY_CONTEXT),
        "rows": job.sizes.batch,
        "chunk": LEAST_CHUNK,
        "resident": pool_sizes(job.options)[0],
        "ram": NO_LIMIT,
        "reuse_ram": NO_LIMIT,
        "reuse_device": 0,
        "spare": 0,
        "drafts": False,
        "copies_weights": False,
    }
    return job.changed(**{name: size for name, size in least.items() if name not in job.given})


def grown(job: Job) -> Job:
    """Raises the least job's sizes in turn, the most precious first, each as far as it fits."""
    chunk = _GPU_CHUNK if job.gpu else _CPU_CHUNK
    job = _raised(job, "context", range(1, (job.shapes.trained_context or _ANY_CONTEXT) + 1))
    job = _raised(job, "copies_weights", [True])
    job = _raised(job, "drafts", [True])
    job = _raised(job, "rows", range(1, FEW_ROWS + 1))
    job = _raised(job, "chunk", doublings(LEAST_CHUNK, min(_FAIR_CHUNK, chunk)))
    if job.gpu:  # on a CPU, tokens would take the RAM that more rows need
        job = _with_spare(job)
    job = _raised(job, "rows", range(1, MOST_ROWS + 1))
    job = _raised(job, "chunk", doublings(LEAST_CHUNK, chunk))
    job = _with_spare(job)
    job = _raised(job, "resident", pool_sizes(job.options))
    job = _raised(job, "reuse_device", [job.kept_sketch_bytes + more for more in _MORE_SKETCHES])
    return _with_ram_limits(job)


def _with_ram_limits(job: Job) -> Job:
    """Kept prompts get half of the limit, or more if a whole context needs it."""
    if "ram" not in job.given:
        job = job.changed(ram=int(min(max(RAM_SHARE * job.ram_left, job.sequence_ram), NO_LIMIT)))
    if "reuse_ram" in job.given:
        return job
    ram, own = job.sizes.ram, job.sizes.batch * job.kept_prompt_bytes
    half = ram // 2 if ram < NO_LIMIT else 0
    return job.changed(reuse_ram=int(min(max(half, _LEAST_REUSE_RAM, own), ram)))


def _with_spare(job: Job) -> Job:
    """Room for the other rows' tokens too, as far as both the GPU and RAM hold them."""
    sizes = job.sizes
    most = (sizes.rows - sizes.batch) * sizes.context
    return _raised(job, "spare", range(most % GROUP, most + 1, GROUP))


def _raised(job: Job, name: str, values: Sequence[int]) -> Job:
    def is_roomy(value: int) -> bool:
        trial = job.changed(**{name: value})
        return trial.fits and trial.sequence_ram <= RAM_SHARE * trial.ram_left

    best = None if name in job.given else largest(values, is_roomy)
    return job.changed(**{name: best}) if best and best > getattr(job.sizes, name) else job
