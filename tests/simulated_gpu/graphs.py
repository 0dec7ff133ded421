"""CUDA graphs. One records work without running it, and replays it at the same addresses."""

import itertools
import threading
import weakref
from collections import Counter, defaultdict
from typing import NamedTuple

import torch

from .memory import accounts, blocks, scramble
from .state import breach, caller, card
from .streams import Lane, Moment, capturing, current_stream, defaults, device_lock, merge

_SPOILT = "CUDA error: operation failed due to a previous error during capture"
_handles = itertools.count(1)


def pool_handle():
    return 0, next(_handles)


class GraphPool:
    """What captures allocate. Memory that one has freed serves the next on the same stream."""

    def __init__(self):
        self.graphs = 0
        self.births = {}  # when each block was allocated, and
        self.deaths = {}  # when it was freed, on one count
        self._times = itertools.count()
        self._used, self._held = Counter(), Counter()  # bytes, by stream

    def idle_bytes(self, stream=None):
        return (self._held - self._used)[stream] if stream else (self._held - self._used).total()

    def add(self, block):
        block.pool, self.births[block] = self, next(self._times)
        self._used[block.stream] += block.charged
        self._held |= self._used
        accounts[block.gpu].graph_pools.add(self)

    def take_back(self, block):
        self.deaths[block] = next(self._times)
        self._used[block.stream] -= block.charged

    def overwritten_by(self, own):
        """Other captures' live blocks, which may lie where a graph's `own` blocks once lay."""
        freed = [(block.stream, self.deaths[block]) for block in own if block in self.deaths]
        first = {stream: death for stream, death in sorted(freed, key=lambda each: -each[1])}
        return [
            block
            for block, birth in [*self.births.items()]
            if block.live and block not in own and birth > first.get(block.stream, birth)
        ]

    def leave(self):
        """A graph has gone. After the last, the pool's memory is the GPU's again."""
        self.graphs -= 1
        if not self.graphs:
            for block in self.births:
                block.pool = None
                if not block.live:
                    del blocks[block.start]
            self.births = {block: 0 for block in self.births if block.live}
            self.deaths, self._used, self._held = {}, Counter(), Counter()
            for account in accounts:
                account.graph_pools.discard(self)


_pools = defaultdict(GraphPool)  # by handle


class Node(NamedTuple):
    moment: Moment
    work: object
    blocks: list  # a graph holds addresses, and not the tensors at them
    line: str


class Capture:
    def __init__(self, stream, pool, mode):
        self.origin, self.gpu, self.pool = stream, stream.device_index, pool
        self.mode, self.thread = mode, threading.current_thread()
        self.nodes, self.streams = [], []
        self.older_blocks = set(pool.births)
        self.spoilt = card.failing_captures > 0
        card.failing_captures -= self.spoilt
        self.join(stream)
        capturing.add(self)

    def join(self, stream):
        stream.capture, stream.lane = self, Lane()
        self.streams.append(stream)

    def binds_thread(self):
        """Whether the calling thread may wait for nothing while this lasts."""
        ours = self.thread is threading.current_thread()
        return self.mode == "global" or (self.mode == "thread_local" and ours)

    def spoil(self, why):
        self.spoilt = True
        return breach(why)

    def record(self, moment, work, used):
        if self.spoilt:
            raise torch.AcceleratorError(_SPOILT)
        moment = moment._replace(clock=dict(moment.clock))
        self.nodes.append(Node(moment, work, [block for block in used if block], caller()))

    def end(self):
        capturing.discard(self)
        last = self.origin.lane.now()
        joined = all(last.follows(each.lane.number, each.lane.tick) for each in self.streams)
        for stream in self.streams:
            stream.capture, stream.lane = None, stream.own_lane
        if self.spoilt:
            raise torch.AcceleratorError(_SPOILT)
        if not joined:
            raise breach("a capture ends before its stream has waited for another that joined it")
        return last.clock


class CUDAGraph:
    """Replays operators and launches, with none of the Python that was around them."""

    def __init__(self, keep_graph=False):
        self._nodes = self._leave = None

    def capture_begin(self, pool=None, capture_error_mode="global", **checks):
        stream, self._handle = current_stream(), pool or pool_handle()
        if stream in defaults or stream.capture:
            raise breach("a capture must begin on an idle stream that is not the default one")
        self._pool = _pools[self._handle]
        if not self._pool.graphs and any(block.live for block in self._pool.births):
            raise breach("torch refuses a pool whose graphs have all gone while its tensors live")
        self._pool.graphs += 1
        self._leave = weakref.finalize(self, self._pool.leave)
        self._leave.atexit = False
        self._capture = Capture(stream, self._pool, capture_error_mode)

    def capture_end(self):
        capture, self._capture = self._capture, None
        self._last = capture.end()
        self._nodes, self._gpu, self._replays = capture.nodes, capture.gpu, 0
        self._own_blocks = set(self._pool.births) - capture.older_blocks
        card.count("captures")

    def pool(self):
        return self._handle

    def reset(self):
        self._nodes = None
        if self._leave:
            self._leave()

    @torch.inference_mode()
    def replay(self):
        if self._nodes is None:
            raise breach("a graph is replayed without a successful capture")
        if (stream := current_stream(self._gpu)).capture:
            raise stream.capture.spoil("a graph is replayed during a capture")
        card.count("replays")
        with device_lock, torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            self._replays += 1
            for (lane, _, clock), work, used, line in self._nodes:
                if not all(block.live or block.pool for block in used):
                    raise breach(f"a graph replays {line} on memory that has been freed")
                clock = stream.lane.clock | self._in_this_replay(clock)
                work(Moment(lane, clock[lane], clock))
            merge(stream.lane.clock, self._in_this_replay(self._last))
            for block in self._pool.overwritten_by(self._own_blocks):
                scramble(block.ram)

    def _in_this_replay(self, clock):
        return {lane: self._replays * len(self._nodes) + tick for lane, tick in clock.items()}
