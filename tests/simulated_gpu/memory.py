"""Device memory and pinned RAM. Both are ordinary RAM, and a table says which is which.

The device works on a shadow of pinned RAM, which reaches the host when it waits for that work. So
the host sees the oldest values that CUDA allows, and a missing wait gives stale bytes.
"""

import ctypes
import weakref
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.dlpack import to_dlpack

from .state import GPUS, breach, card
from .streams import after_waits, current_stream, finished

GARBAGE = 0xFF  # in new memory: NaN as a float, -1 as an integer
_GRAIN = 512  # torch rounds each allocation on a GPU up to this
_DLPACK_CUDA = 2
_capsule_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)

blocks = {}  # what a kernel may use, by address
_in_flight = set()  # pinned blocks with work that the host has not waited for


@dataclass
class Account:
    """One GPU's bytes. It knows no fragmentation, and no operator's own workspace."""

    allocated: int = 0
    peak: int = 0
    peak_reserved: int = 0
    graph_pools: set = field(default_factory=set)

    @property
    def reserved(self):
        return self.allocated + sum(pool.idle_bytes() for pool in [*self.graph_pools])

    def charge(self, size, at_hand):
        """`at_hand` bytes are reserved already, by the graph's pool that will hold it."""
        if (reserved := self.reserved + max(size - at_hand, 0)) > card.size:
            raise torch.OutOfMemoryError(
                f"CUDA out of memory. Tried to allocate {size / 2**20:.2f} MiB. The GPU has a "
                f"total capacity of {card.size / 2**20:.2f} MiB of which "
                f"{max(card.size - self.reserved, 0) / 2**20:.2f} MiB is free."
            )
        self.allocated += size
        self.peak = max(self.peak, self.allocated)
        self.peak_reserved = max(self.peak_reserved, reserved)

    def reset_peaks(self):
        self.peak, self.peak_reserved = self.allocated, self.reserved


accounts = [Account() for _ in range(GPUS)]


class Block:
    """One allocation. It is `live` for as long as torch's storage is."""

    gpu = pool = None

    def __init__(self, storage, ram):
        self.start, self.size, self.live = storage.data_ptr(), storage.nbytes(), True
        self.ram = ram  # the CPU storage that the device's work really reads and writes
        self.uses = {}  # {lane: {(start, end, writes): (tick, who)}}
        self.last_ticks = {}  # by lane
        storage.block = self
        if self.size:
            blocks[self.start] = self
            weakref.finalize(storage, self.free).atexit = False

    def free(self):
        self.live = False
        del blocks[self.start]

    def use(self, moment, start, end, writes, who):
        """Notes an access to those bytes, which other streams' accesses must be ordered with."""
        for lane, last in [*self.last_ticks.items()]:
            if last <= finished.get(lane, 0):
                del self.last_ticks[lane], self.uses[lane]
            elif not moment.follows(lane, last):
                for (low, high, wrote), (tick, other) in self.uses[lane].items():
                    overlaps = (writes or wrote) and low < end and start < high
                    if overlaps and not moment.follows(lane, tick):
                        raise breach(f"{who} races with {other} on another stream")
        self._note(moment.lane, moment.tick, (start, end, writes), who)

    def _note(self, lane, tick, access, who):
        self.uses.setdefault(lane, {})[access] = tick, who
        self.last_ticks[lane] = max(tick, self.last_ticks.get(lane, 0))


class DeviceBlock(Block):
    def __init__(self, storage, ram, gpu, dtype):
        self.dtype = dtype
        self.gpu, self.stream, self.recorded = gpu, current_stream(gpu), False
        self.charged = -(-storage.nbytes() // _GRAIN) * _GRAIN
        pool = self.stream.capture.pool if self.stream.capture and self.charged else None
        accounts[gpu].charge(self.charged, pool.idle_bytes(self.stream) if pool else 0)
        super().__init__(storage, ram)
        if pool:
            pool.add(self)
        elif self.stream.freed_in_use:
            self._inherit_uses()

    def _inherit_uses(self):
        """torch could have made this block from any that its stream has freed."""
        now, freed = self.stream.own_lane.now(), self.stream.freed_in_use
        freed[:] = [(size, *when) for size, *when in freed if not now.follows(*when)]
        for size, lane, tick in freed:
            if size >= self.size:
                self._note(lane, tick, (0, self.size, True), "a use of memory that was then freed")

    def free(self):
        accounts[self.gpu].allocated -= self.charged
        if self.pool:  # a graph still replays on it
            self.live = False
            self.pool.take_back(self)
            return
        now = self.stream.own_lane.now()
        for lane, tick in [*self.last_ticks.items()]:
            if not self.recorded and not now.follows(lane, tick):
                self.stream.freed_in_use.append((self.size, lane, tick))
        super().free()


class Transfer(NamedTuple):
    """Work on pinned RAM that the host has not waited for."""

    lane: int
    tick: int
    edges: np.ndarray  # where each run of bytes starts and ends
    writes: bool
    by_kernel: bool


class PinnedBlock(Block):
    def __init__(self, storage):
        self.charged = 1 << (storage.nbytes() - 1).bit_length()
        _charge_pinned(self.charged)
        self.host = _bytes_of(storage)
        # Where `host` differs from `agreed`, the host has written.
        self.shadow, self.agreed = (np.zeros(len(self.host), np.uint8) for _ in range(2))
        if card.runs_kernels:  # or the pages of a long context would take real memory, thrice
            self.host[:] = self.shadow[:] = self.agreed[:] = GARBAGE
        self.transfers = []
        super().__init__(storage, torch.from_numpy(self.shadow).untyped_storage())

    def free(self):
        card.pinned_bytes -= self.charged
        if any(each.by_kernel for each in self.transfers):  # torch tracks only its own copies
            breach("pinned RAM was freed while a kernel may be using it")
        super().free()

    def take_host_writes(self, start, end):
        """Call this before the device touches those bytes."""
        if (changed := start + np.flatnonzero(self.host[start:end] != self.agreed[start:end])).size:
            self.shadow[changed] = self.agreed[changed] = self.host[changed]
            if any(
                (each.edges.searchsorted(changed, "right") % 2).any() for each in self.transfers
            ):
                raise breach("the host wrote pinned RAM that the device may still be using")

    def begin_transfer(self, moment, edges, writes, by_kernel):
        self.transfers.append(Transfer(moment.lane, moment.tick, edges, writes, by_kernel))
        _in_flight.add(self)

    def is_pending(self, start, end):
        return (self.shadow[start:end] != self.agreed[start:end]).any()

    def deliver(self):
        done, left = {}, []
        for each in self.transfers:
            if each.tick <= finished.get(each.lane, 0):
                span = each.edges[0], each.edges[-1]
                done[span] = done.get(span) or each.writes
            else:
                left.append(each)
        try:
            for (start, end), writes in done.items():
                self.take_host_writes(start, end)
                if writes:
                    self.host[start:end] = self.agreed[start:end] = self.shadow[start:end]
        finally:
            self.transfers = left


def _deliver_finished():
    with ExitStack() as deliveries:  # a breach in one does not hold up the others
        for block in [*_in_flight]:
            if block.live and block.transfers:
                deliveries.callback(block.deliver)
            else:
                _in_flight.discard(block)


after_waits.append(_deliver_finished)


def _charge_pinned(size):
    too_much = card.pinning_limit is not None and card.pinned_bytes + size > card.pinning_limit
    if too_much or card.pins_left == 0:
        card.count("refused_pins")
        raise torch.AcceleratorError("CUDA error: out of memory")  # not an OutOfMemoryError
    card.count("pins")
    card.pinned_bytes += size
    if card.pins_left:
        card.pins_left -= 1


def _bytes_of(storage):
    """A view that does not keep the storage alive."""
    whole = (ctypes.c_uint8 * storage.nbytes()).from_address(storage.data_ptr())
    return np.frombuffer(whole, np.uint8)


def scramble(storage):
    ctypes.memset(storage.data_ptr(), GARBAGE, storage.nbytes())


def block_of(tensor):
    """None for pageable RAM."""
    return getattr(tensor.untyped_storage(), "block", None)


def span_of(tensor):
    """The first byte of its block that a tensor covers, and the end."""
    first, size = tensor.storage_offset(), tensor.element_size()
    reach = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return first * size, (first + reach + 1) * size


def to_device(tensor, gpu):
    """Relabels a new CPU tensor through DLPack. It becomes a plain Tensor with the CUDA key."""
    if tensor.storage_offset():
        tensor = tensor.clone()
    capsule = to_dlpack(tensor)
    device = (ctypes.c_int32 * 2).from_address(_capsule_address(capsule, b"dltensor") + 8)
    device[:] = _DLPACK_CUDA, gpu
    result = torch._C._from_dlpack(capsule)
    DeviceBlock(result.untyped_storage(), tensor.untyped_storage(), gpu, tensor.dtype)
    return result


def as_device_sees(tensor):
    """A CPU tensor on the same bytes, which does not keep them allocated."""
    if not (block := block_of(tensor)):
        return tensor
    alias = torch.frombuffer(bytearray(16), dtype=tensor.dtype)
    alias.set_(block.ram, tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_neg(alias, tensor.is_neg())
    return alias
