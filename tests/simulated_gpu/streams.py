"""Streams and events. Work runs at once, and vector clocks say what CUDA would have ordered."""

import itertools
import threading
import time
from typing import NamedTuple

import torch

from .state import GPUS, breach, caller, card, selected

device_lock = threading.RLock()  # one piece of work runs at a time
finished = {}  # for each lane, the last tick that the host has waited for
after_waits = []  # functions to call when that has moved
capturing = set()  # the captures that are under way
_numbers = itertools.count()


def merge(clock, other):
    for lane, tick in other.items():
        clock[lane] = max(clock.get(lane, 0), tick)


class Moment(NamedTuple):
    """When a piece of work runs."""

    lane: int
    tick: int
    clock: dict  # for each lane, the last tick that comes before it

    def follows(self, lane, tick):
        return tick <= max(self.clock.get(lane, 0), finished.get(lane, 0))


class Lane:
    """Work in order: a stream's, or a branch of a graph."""

    def __init__(self):
        self.number, self.tick, self.clock = next(_numbers), 0, {}

    def now(self):
        return Moment(self.number, self.tick, self.clock)

    def advance(self):
        self.tick = self.clock[self.number] = self.tick + 1
        return self.now()


def gpu_of(device):
    if not isinstance(device, int | None) and (device := torch.device(device)).type != "cuda":
        raise ValueError(f"Expected a cuda device, but got: {device}")
    if (index := getattr(device, "index", device)) is not None and index >= GPUS:
        raise breach(f"invalid device ordinal {index}")
    return selected.gpu if index is None else index


class Stream:
    def __init__(self, device=None, priority=0):
        self.device_index = gpu_of(device)
        self.device = torch.device("cuda", self.device_index)
        self.lane = self.own_lane = Lane()  # in a capture, `lane` is the graph's
        self.cuda_stream = self.stream_id = self.lane.number
        self.capture = None
        self.freed_in_use = []  # memory that torch would lend again, while other streams use it
        self._contexts = []
        streams[self.cuda_stream] = self

    def submit(self, work, kind, blocks=()):
        """Runs `work(moment)`, or records it. `blocks` are the memory that it is known to use."""
        with device_lock:
            if self.capture:
                self.capture.record(self.lane.advance(), work, blocks)
            else:
                card.count(kind)
                work(self.lane.advance())

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        if event.capture and not self.capture:
            event.capture.join(self)
        elif self.capture and event.capture is not self.capture:
            raise self.capture.spoil("a capture depends on a stream that is not part of it")
        with device_lock:
            merge(self.lane.clock, event.clock)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def synchronize(self, why="Stream.synchronize"):
        wait(why, self.lane.clock, self.capture)

    def finish_quietly(self):
        """The work that was just submitted belongs to a wait that has been counted."""
        _finish(self.lane.clock)

    def query(self):
        self.synchronize("Stream.query")  # so that a loop which polls it ends
        return True

    def __enter__(self):
        self._contexts.append(StreamContext(self))
        self._contexts[-1].__enter__()
        return self

    def __exit__(self, *error):
        self._contexts.pop().__exit__()


class StreamContext:
    def __init__(self, stream):
        self.stream = stream

    def __enter__(self):
        self.before = selected.gpu, dict(selected.streams)
        if self.stream:
            set_stream(self.stream)

    def __exit__(self, *error):
        selected.gpu, selected.streams = self.before


class Event:
    def __init__(self, *args, **kinds):
        self.clock, self.capture, self.time, self.polled = {}, None, None, False

    def record(self, stream=None):
        stream = stream or current_stream()
        self.clock, self.capture = dict(stream.lane.clock), stream.capture
        self.time, self.polled = time.perf_counter(), False

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def synchronize(self):
        wait("Event.synchronize", self.clock, self.capture, explicit=True)

    def query(self):
        """Pending work ends between the first call and the second, so both branches run."""
        if self.polled:
            _finish(self.clock)
        self.polled = True
        return all(tick <= finished.get(lane, 0) for lane, tick in self.clock.items())

    def elapsed_time(self, end):
        return 1000 * (end.time - self.time)


streams = {}  # by `cuda_stream`
defaults = [Stream(gpu) for gpu in range(GPUS)]


def current_stream(device=None):
    gpu = gpu_of(device)
    return selected.streams.get(gpu) or defaults[gpu]


def set_stream(stream):
    selected.gpu = stream.device_index
    selected.streams[stream.device_index] = stream


def synchronize(device=None):
    gpu, clock = gpu_of(device), {}
    with device_lock:
        for stream in [*streams.values()]:
            if stream.device_index == gpu:
                merge(clock, stream.own_lane.clock)
    # No thread may wait for a whole GPU during a capture on it, whatever the capture's mode.
    capture = next((each for each in [*capturing] if each.gpu == gpu), None)
    wait("torch.cuda.synchronize", clock, capture, explicit=True)


def wait(why, clock, capture, explicit=False):
    """The host waits for all that `clock` covers. `capture` is one that this work is part of."""
    if capture := capture or next((each for each in [*capturing] if each.binds_thread()), None):
        raise capture.spoil(f"{why} waits for the device during a capture")
    if selected.forbids_waits and not explicit:
        raise RuntimeError(f"called a synchronizing CUDA operation: {why} [{caller()}]")
    card.count("waits")
    card.count("waited_at", caller())
    _finish(clock)


def _finish(clock):
    with device_lock:
        merge(finished, clock)
        for function in after_waits:
            function()
