"""A decode step at a context, for every cache in turns."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Protocol

import torch

from ..._stream.layer import Layer
from ..._stream.stats import combined
from ...kernels.layout import GROUP, sealed_groups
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

    def empty(self, floor: Entrant, steps: int) -> Callable[[], object] | None:
        """A step with no context."""


@torch.inference_mode()
def measure_steps(
    subject: Subject, entrants: Sequence[Entrant], context: int, tokens: int, rounds: int = 1
) -> list[StepFigures]:
    """With several `rounds`, a cache that is prefilled is prefilled that often."""
    forget_graphs(entrants)
    turns = WARM_UP + tokens
    skipped: dict[str, str] = {}  # these are by the entrant's name
    contenders: dict[str, Contender] = {}
    prefills: dict[str, list[float]] = {entrant.name: [] for entrant in entrants}
    for entrant in [*entrants] * rounds:
        if (name := entrant.name) in skipped or (name in contenders and not prefills[name]):
            continue
        contenders.pop(name, None)
        try:
            contenders[name] = subject.contender(entrant, context, turns)
        except CANNOT_RUN as error:
            skipped[name] = reason(error)
        else:
            prefills[name] += filter(None, [contenders[name].prefill_s])
    steps = {name: contender.step for name, contender in contenders.items()}
    for floor in (entrant.floor for entrant in entrants if entrant.name in contenders):
        if floor.name not in steps and (empty := subject.empty(floor, turns)):
            steps[floor.name] = empty
    seconds = take_turns(steps, turns, subject.device)
    ms = {name: 1000 * median(each[WARM_UP:]) for name, each in seconds.items()}

    def figures(entrant: Entrant) -> StepFigures:
        if (name := entrant.name) in skipped:
            return StepFigures(name, context, skipped=skipped[name])
        usage = contenders[name].usage()
        return StepFigures(
            cache=name,
            context=context,
            ms_per_token=ms[name],
            empty_ms=ms.get(entrant.floor.name),
            prefill_s=min(prefills[name], default=None),
            device_bytes=usage.device_bytes,
            host_bytes=usage.host_bytes,
            gb_per_s=usage.step_bytes / ms[name] / 1e6,
            hit_rate=usage.hit_rate,
            cells=usage.cells,
        )

    return list(map(figures, entrants))


def streamed_usage(layers: Collection[Layer], length: int, steps: int) -> Usage:
    """Of layers with one sequence, which `steps` single tokens have brought to this length."""
    lengths = range(length - steps + 1, length + 1)
    window = sum(cells - GROUP * sealed_groups(cells) for cells in lengths) / steps
    each, step_bytes, cells = [layer.stats() for layer in layers], 0.0, 0.0
    for layer, stats in zip(layers, each, strict=True):
        layout, raw = layer.store.layout, layer.store.window  # [rows, H, 2, WINDOW, width]
        scanned = sealed_groups(length) * layout.digest_bytes * (0 < layer.options.limit < length)
        step_bytes += raw.shape[1] * (scanned + 2 * window * layout.width * raw.dtype.itemsize)
        step_bytes += (stats.lookups + stats.misses) * layout.page_bytes / steps
        cells += (window + stats.lookups * layout.page / raw.shape[1] / steps) / len(layers)
    total = combined(each)
    hit_rate = total.hit_rate if total.lookups else None
    return Usage(total.device_bytes, total.host_bytes, step_bytes, hit_rate, cells or None)
