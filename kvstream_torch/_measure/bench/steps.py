"""A decode step at a context, for every cache in turns."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Protocol

import torch

from ..._stream.stream import KVStream
from ...kernels.layout import GROUP, sealed_groups
from ..cells import decoded_cells
from .entrants import Entrant, forget_graphs
from .timing import CANNOT_RUN, WARM_UP, reason, take_turns


@dataclass(frozen=True)
class StepFigures:
    cache: str
    context: int
    ms_per_token: float | None = None  # the median
    empty_ms: float | None = None  # with no context, in the same turns
    prefill_s: float | None = None  # the best round; None for a cache that was filled directly
    device_bytes: int | None = None
    host_bytes: int | None = None
    gb_per_s: float | None = None
    hit_rate: float | None = None
    cells: float | None = None  # the mean that a query attended to
    skipped: str | None = None


@dataclass(frozen=True)
class Usage:
    device_bytes: int
    host_bytes: int
    step_bytes: float  # the least that one step reads
    hit_rate: float | None = None
    cells: float | None = None


@dataclass(frozen=True)
class Contender:
    step: Callable[[], object]
    usage: Callable[[], Usage]
    prefill_s: float | None = None


class Subject(Protocol):
    """What takes a step: a model, or one layer's attention."""

    @property
    def device(self) -> torch.device: ...

    def contender(self, entrant: Entrant, context: int, steps: int) -> Contender:
        """A cache that holds `context` tokens, and can take `steps` more."""

    def empty(self, compiled: bool, steps: int) -> Callable[[], object] | None:
        """A step with no context."""


@torch.inference_mode()
def measure_steps(
    subject: Subject, entrants: Sequence[Entrant], context: int, tokens: int, rounds: int = 1
) -> list[StepFigures]:
    """With several `rounds`, a cache that is prefilled is prefilled that often."""
    forget_graphs(entrants)
    turns, rows = WARM_UP + tokens, {}
    contenders: dict[Entrant, Contender] = {}
    prefills: dict[Entrant, list[float]] = {entrant: [] for entrant in entrants}
    for entrant in [*entrants] * rounds:
        if entrant in rows or (entrant in contenders and not prefills[entrant]):
            continue
        contenders.pop(entrant, None)
        try:
            contenders[entrant] = subject.contender(entrant, context, turns)
        except CANNOT_RUN as error:
            rows[entrant] = StepFigures(entrant.name, context, skipped=reason(error))
        else:
            prefills[entrant] += filter(None, [contenders[entrant].prefill_s])
    steps = {entrant.name: contender.step for entrant, contender in contenders.items()}
    for compiled in {entrant.compiled for entrant in contenders}:
        if empty := subject.empty(compiled, turns):
            steps[f"empty {compiled}"] = empty
    seconds = take_turns(steps, turns, subject.device)
    ms = {name: 1000 * median(each[WARM_UP:]) for name, each in seconds.items()}
    for entrant, contender in contenders.items():
        usage = contender.usage()
        rows[entrant] = StepFigures(
            cache=entrant.name,
            context=context,
            ms_per_token=ms[entrant.name],
            empty_ms=ms.get(f"empty {entrant.compiled}"),
            prefill_s=min(prefills[entrant], default=None),
            device_bytes=usage.device_bytes,
            host_bytes=usage.host_bytes,
            gb_per_s=usage.step_bytes / ms[entrant.name] / 1e6,
            hit_rate=usage.hit_rate,
            cells=usage.cells,
        )
    return [rows[entrant] for entrant in entrants]


def streamed_usage(streams: Collection[KVStream], steps: int) -> Usage:
    device = host = lookups = misses = 0
    step_bytes = 0.0
    for stream in streams:
        stats, layout = stream.stats(), stream._options.layout(stream._head_dim)
        assert stream._dtype
        groups = sealed_groups(stream.length)
        scanned = groups * layout.digest_bytes if 0 < stream._options.limit < stream.length else 0
        raw = 2 * (stream.length - groups * GROUP) * layout.width * stream._dtype.itemsize
        step_bytes += stream._kv_heads * (scanned + raw)
        step_bytes += (stats.lookups + stats.misses) * layout.page_bytes / steps
        device, host = device + stats.device_bytes, host + stats.host_bytes
        lookups, misses = lookups + stats.lookups, misses + stats.misses
    hit_rate = 1 - misses / lookups if lookups else None
    return Usage(device, host, step_bytes, hit_rate, decoded_cells(streams, steps))
