"""What to change about a job that does not fit."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from .._base.advice import setting, shown_bytes
from .._base.options import MAX_SIZE, MIN_BUDGET
from .cost import Job
from .growth import NO_LIMIT, doublings, largest, pool_sizes
from .weights import Weights

LOSSLESS = {"ram", "reuse_device", "reuse_ram", "resident", "rows"}  # these change no output
_SMALLEST_CHUNK = 256
_SMALLER_FORMATS = ("int8", "k8v4", "q4")  # from the least loss
_SMALL_BITS = 4


def remedy(job: Job) -> dict[str, Any] | None:
    """The least harmful changes with which it fits, as a user would type them. None if none do."""
    changes: dict[str, Any] = {}
    concessions = _concessions(job)
    while not job.changed(**changes).fits:
        if not (step := next(concessions, None)):
            return None
        changes |= step
    for name in reversed(list(changes)):
        if job.changed(**(rest := {k: v for k, v in changes.items() if k != name})).fits:
            changes = rest
    for name in (name for name in ("chunk", "rows", "resident") if name in changes):
        ends = changes[name], getattr(job.sizes, name)
        values = range(*ends) if name == "rows" else doublings(*ends)
        changes[name] = _most(job.changed(**changes), name, values)
    if "ram" in changes:
        changes["ram"] = f"{-(-job.changed(**changes).sequence_ram // 2**20)}m"
    return changes | ({"dtype": "bfloat16"} if "dtype" in changes else {})


def _concessions(job: Job) -> Iterator[dict[str, Any]]:
    sizes, options = job.sizes, job.options
    yield {"ram": NO_LIMIT}
    yield {"resident": min(sizes.resident, pool_sizes(options)[0])}
    yield {"reuse_device": 0}
    yield {"rows": sizes.batch}
    yield {"chunk": min(sizes.chunk, _SMALLEST_CHUNK)}  # it changes rounding
    yield {"resident": min(sizes.resident, MIN_BUDGET)}  # and these two cost much time
    yield {"reuse_ram": 0}
    if job.dtype == torch.float32 and not job.weights.loaded:
        yield {"dtype": torch.bfloat16}
    for format in _SMALLER_FORMATS:
        if replace(options, format=format).layout(64).page_bytes < options.layout(64).page_bytes:
            yield {"format": format}


def _most(job: Job, name: str, values: Any) -> int:
    return largest(values, lambda value: job.changed(**{name: value}).fits) or 0


def longest_context(job: Job) -> int:
    return _most(job, "context", range(1, MAX_SIZE + 1))


def most_rows(job: Job) -> int:
    """Of the job's own; 0 if not even its batch fits."""
    return _most(job, "rows", range(job.sizes.batch, job.sizes.rows + 1))


def with_four_bits(job: Job) -> Job | None:
    """For a 4-bit checkpoint, if that is smaller."""
    small = job.changed(weights=Weights(job.shapes.model, _SMALL_BITS))
    return small if small.cost.weights < job.cost.weights else None


def lacking(job: Job) -> str:
    (device, ram), weights = job.totals, job.cost.weights
    if not job.weights_fit:
        device, ram = (weights, 0) if job.gpu else (0, weights)
    places = [
        (device, "of the GPU", job.machine.device or 0, "is available"),
        (ram, "of RAM", job.machine.ram, "is available"),
        (job.sequence_ram, "for its tokens", job.sizes.ram, f"is the limit of {setting('ram')}"),
    ]
    lacks = " and ".join(
        f"{shown_bytes(needed)} {place} where {shown_bytes(limit)} {source}"
        for needed, place, limit, source in places
        if needed > limit
    )
    return f"{'the job needs' if job.weights_fit else 'the weights alone need'} {lacks}"


def shortfall(job: Job) -> str:
    """Why a job is refused and what would help, in one line."""
    remedies = []
    if longest := longest_context(job):
        remedies.append(f"keep to {longest:,} tokens")
    if changes := remedy(job):
        named = " ".join(setting(*change) for change in changes.items())
        lossy = "" if changes.keys() <= LOSSLESS else ", which changes the output a little"
        remedies.insert(len(remedies) if lossy else 0, f"give {named}{lossy}")
    elif (small := with_four_bits(job)) and remedy(small) is not None:
        remedies.append(
            f"use a 4-bit checkpoint, which would take {shown_bytes(small.cost.weights)}"
        )
    return f"{lacking(job)}; {', or '.join(remedies or ['choose a smaller model'])}"
