"""What a test can set and read of the simulated GPUs, and what each thread has selected."""

import threading
import traceback
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field

GPUS = 2
# The targets, and the shared memory that a block may have on each.
SHARED_BYTES = {
    "sm_61": 48 * 1024,
    "sm_80": 163 * 1024,
    "sm_89": 99 * 1024,
    "sm_90": 227 * 1024,  # only for decoding: prefill uses wgmma there
    "sm_120": 99 * 1024,
    "gfx942": 64 * 1024,  # AMD's only compile
    "gfx1100": 64 * 1024,
}
_NOT_CALLERS = (
    "/simulated_gpu/",
    "/torch/",
    "/triton/runtime/",
    "/triton/compiler/",
    "/weakref.py",
    "/contextlib.py",
)


class BreachError(RuntimeError):
    """On a real GPU this would be an error, a race or a wrong result."""


@dataclass
class Counts:
    waits: int = 0  # of the host for the device
    launches: int = 0  # of Triton kernels by the host, so not those in a graph
    operators: int = 0  # torch's, likewise; views and allocations are none
    captures: int = 0
    replays: int = 0
    pins: int = 0  # allocations of pinned RAM
    refused_pins: int = 0
    waited_at: Counter = field(default_factory=Counter)  # by "folder/file.py:line"
    kernels: Counter = field(default_factory=Counter)  # that ran, in graphs too, by name

    def __str__(self):
        names = "waits", "launches", "operators", "captures", "replays"
        return ", ".join(f"{getattr(self, name):,} {name}" for name in names)


class Card:
    """The settings may change at any time. pytest puts them back after each test."""

    SETTINGS = ("size", "pinning_limit", "pins_left", "failing_captures", "runs_kernels")

    def __init__(self):
        self.installed, self.target = False, "sm_89"
        self.size = 24 * 2**30  # bytes of each GPU
        self.pinning_limit = None  # bytes in all
        self.pins_left = None  # so many more allocations of pinned RAM succeed, and then none
        self.failing_captures = 0  # so many of the next captures fail, through no one's fault
        self.runs_kernels = True  # or they are only compiled and counted, and results are garbage
        self.pinned_bytes = 0  # in use, each allocation rounded up to a power of two as torch does
        self.breaches = []  # kept as well as raised, since a program may catch the error
        self.total = Counts()
        self._counters = [self.total]

    @contextmanager
    def counting(self):
        """Yields the `Counts` of what every thread does within the block."""
        self._counters = [*self._counters, counts := Counts()]
        try:
            yield counts
        finally:
            self._counters = [each for each in self._counters if each is not counts]

    def count(self, name, key=None):
        for counts in self._counters:
            if key is None:
                setattr(counts, name, getattr(counts, name) + 1)
            else:
                getattr(counts, name)[key] += 1


class Selected(threading.local):
    def __init__(self):
        self.gpu = 0
        self.streams = {}  # by GPU, where it is not the default one
        self.forbids_waits = False  # torch.cuda.set_sync_debug_mode


card, selected = Card(), Selected()


def caller():
    """The innermost line that is neither the simulator's nor a library's beneath it."""
    for frame, line in traceback.walk_stack(None):
        name = frame.f_code.co_filename
        if not any(part in name for part in _NOT_CALLERS):
            return f"{'/'.join(name.split('/')[-2:])}:{line}"


def breach(text):
    """Notes it, and returns the error to raise."""
    card.breaches.append(f"{text} [{caller()}]")
    return BreachError(card.breaches[-1])
