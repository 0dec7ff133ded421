"""Caches take turns, a step each, so that a noisy machine slows them alike."""

import argparse
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from statistics import median

import torch

from ..._base.options import Options, parse_choice
from ..._base.ram import available_ram
from ..._base.tensors import synchronize
from ..._measure.hardware import choose_device, choose_dtype
from ..._stream.stream import KVStream
from ...kernels.layout import GROUP, sealed_groups

WARM_UP = 3  # steps that load kernels and fill the pool, and are not timed


class SkippedError(Exception):
    """This cache cannot run here; the message says why."""


@dataclass(frozen=True)
class Row:
    cache: str
    context: int
    ms_per_token: float | None = None  # the median
    prefill_s: float | None = None  # the best round; None for a cache that was filled directly
    device_bytes: int | None = None
    host_bytes: int | None = None
    gb_per_s: float | None = None
    hit_rate: float | None = None
    skipped: str | None = None


@dataclass(frozen=True)
class Usage:
    device_bytes: int
    host_bytes: int
    step_bytes: float  # the least that one step reads
    hit_rate: float | None = None


@dataclass(frozen=True)
class Contender:
    step: Callable[[], object]
    usage: Callable[[], Usage]


class Bench(ABC):
    subject: str

    def __init__(self, args: argparse.Namespace, options: Options, peers: Collection[str]) -> None:
        self.args, self.steps = args, WARM_UP + args.tokens
        self.device = choose_device(args.device)
        self.dtype = choose_dtype(args.dtype, self.device)
        listed = ["kvstream", *peers] if args.caches is None else args.caches.lower().split(",")
        self.names = list(dict.fromkeys(name.strip() for name in listed))
        self.ours: dict[str, Options] = {}
        for name in self.names:
            if name.partition(":")[0] == "kvstream":
                evict = Options.parse(evict=name.partition(":")[2] or options.evict).evict
                self.ours[name] = replace(options, evict=evict)
            else:
                parse_choice("each of --caches", name, ("kvstream", "kvstream:POLICY", *peers))
        self._floor: list[float] = []

    @abstractmethod
    def contender(self, name: str, context: int) -> Contender:
        """A cache that holds this many tokens."""

    def empty(self) -> Contender | None:
        """What a step costs with no context."""
        return None

    def prefill_seconds(self, name: str, context: int) -> float | None:
        return None

    def measure(self, context: int) -> list[Row]:
        rows, contenders = {}, {}
        for name in self.names:
            try:
                contenders[name] = self.contender(name, context)
            except (SkippedError, MemoryError, torch.OutOfMemoryError) as error:
                rows[name] = Row(name, context, skipped=str(error).split(". ")[0])
        steps = {name: contender.step for name, contender in contenders.items()}
        if empty := self.empty():
            steps["floor"] = empty.step
        seconds = self._take_turns(steps)
        self._floor += seconds.get("floor", [])
        for name, contender in contenders.items():
            usage, step = contender.usage(), median(seconds[name])
            rows[name] = Row(
                cache=name,
                context=context,
                ms_per_token=1000 * step,
                prefill_s=self.prefill_seconds(name, context),
                device_bytes=usage.device_bytes,
                host_bytes=usage.host_bytes,
                gb_per_s=usage.step_bytes / step / 1e9,
                hit_rate=usage.hit_rate,
            )
        return [rows[name] for name in self.names]

    def floor_ms(self) -> float | None:
        return 1000 * median(self._floor) if self._floor else None

    def timed(self, work: Callable[[], object]) -> float:
        synchronize(self.device)
        start = time.perf_counter()
        work()
        synchronize(self.device)
        return time.perf_counter() - start

    def check_room(self, size: float, on_host: bool = False) -> None:
        free = available_ram()
        if self.device.type == "cuda" and not on_host:
            torch.cuda.empty_cache()
            free = torch.cuda.mem_get_info(self.device)[0]
        if size > 0.8 * free:  # the rest is for a step's own tensors
            raise SkippedError(f"it needs {size / 2**30:.1f} GiB, and {free / 2**30:.1f} is free")

    def _take_turns(self, steps: dict[str, Callable[[], object]]) -> dict[str, list[float]]:
        names = list(steps)
        seconds: dict[str, list[float]] = {name: [] for name in names}
        for turn in range(self.steps):
            for index in torch.randperm(len(names)).tolist():  # who went before matters too
                elapsed = self.timed(steps[names[index]])
                seconds[names[index]] += [elapsed] * (turn >= WARM_UP)
        return seconds


def streamed_usage(streams: Iterable[KVStream], steps: int) -> Usage:
    device = host = lookups = misses = 0
    step_bytes = 0.0
    for stream in streams:
        stats, layout = stream.stats(), stream._options.layout(stream._head_dim)
        assert stream._engine
        groups, window = sealed_groups(stream.length), stream._engine.store.window
        scanned = groups * layout.digest_bytes if 0 < stream._options.limit < stream.length else 0
        raw = 2 * (stream.length - groups * GROUP) * layout.width * window.element_size()
        step_bytes += stream._kv_heads * (scanned + raw)
        step_bytes += (stats.lookups + stats.misses) * layout.page_bytes / steps
        device, host = device + stats.device_bytes, host + stats.host_bytes
        lookups, misses = lookups + stats.lookups, misses + stats.misses
    return Usage(device, host, step_bytes, 1 - misses / lookups if lookups else None)
