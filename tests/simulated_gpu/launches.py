"""Triton's driver. Kernels are really compiled, and the emulator runs their PTX."""

import ctypes
from bisect import bisect_right
from functools import cache, partial
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.runtime.errors import OutOfResources

from .memory import block_of, blocks
from .ptx.program import KernelFaultError, Program, Region
from .state import SHARED_BYTES, breach, card, selected
from .streams import current_stream, streams

# The cycles that a load is assumed to take, for the model of time. Arrays of bytes, which are the
# pool and the sketch, are taken to be in DRAM, and all else to be in L2.
L2, DRAM, HOST = 250, 600, 3000
_REGION_BYTES = 2**16  # at most; each byte takes eight more to say who has touched it
_MOST_BLOCKS = 2**31 - 1, 65535, 65535

loaded = []  # each binary that has been launched
watchers = []  # each is shown (kernel, its Result, its Touched regions) after a launch
_turns = count()


class Driver:
    def get_current_target(self):
        if card.target.startswith("sm_"):
            return GPUTarget("cuda", int(card.target[3:]), 32)
        return GPUTarget("hip", card.target, 64 if card.target.startswith("gfx9") else 32)

    def get_current_device(self):
        return selected.gpu

    def get_current_stream(self, device=None):
        return current_stream(device).cuda_stream

    def get_active_torch_device(self):
        return torch.device("cuda", selected.gpu)


class Touched(NamedTuple):
    block: object
    region: Region
    seen: np.ndarray  # for each byte; 0 until it is touched


class Reach:
    """The memory that one launch has touched."""

    def __init__(self, name, gpu):
        self.name, self.gpu, self.touched = name, gpu, []
        self.error = None  # which cannot pass through C++
        self._starts = sorted(blocks)

    def find(self, address):
        try:
            return self._find(address)
        except BaseException as error:
            self.error = error

    def _find(self, address):
        block = blocks.get(self._starts[bisect_right(self._starts, address) - 1])
        if not block or not 0 <= address - block.start < block.size:
            return None
        start = (address - block.start) // _REGION_BYTES * _REGION_BYTES
        end = min(start + _REGION_BYTES, block.size)
        if block.gpu is None:
            block.take_host_writes(start, end)
        elif block.gpu != self.gpu:
            raise breach(f"{self.name} on cuda:{self.gpu} uses the memory of cuda:{block.gpu}")
        seen = np.zeros(end - start, np.uint64)
        latency = HOST if block.gpu is None else DRAM if block.dtype == torch.uint8 else L2
        places = block.start + start, block.start + end, block.ram.data_ptr() + start
        region = Region(*places, seen.ctypes.data, latency, block.gpu is None, low=(end, end))
        self.touched.append(Touched(block, region, seen))
        return ctypes.addressof(region)

    def note_uses(self, moment):
        for block, region, seen in self.touched:
            first = region.start - block.start
            for writes in (False, True):
                if region.high[writes]:
                    span = first + region.low[writes], first + region.high[writes]
                    block.use(moment, *span, writes, self.name)
            if block.gpu is None:
                edges = first + np.flatnonzero(np.diff(seen != 0, prepend=False, append=False))
                block.begin_transfer(moment, edges, bool(region.high[True]), by_kernel=True)


def execute(kernel, gpu, grid, values, moment):
    card.count("kernels", kernel.name)
    # Arenas outlive a test, and later ones would follow the addresses that `locate` gives them.
    if not card.runs_kernels and not (kernel.name == "_locate" and "ptx" in kernel.asm):
        return
    turn = next(_turns)
    order = (0, 1, turn + 2)[hash((turn,)) % 3]  # in a sequence that does not repeat
    reach, facts = Reach(kernel.name, gpu), kernel.metadata
    try:
        result = program_of(kernel).launch(
            grid, facts.num_warps, facts.shared, values, reach.find, order
        )
    except KernelFaultError as fault:
        raise reach.error or breach(str(fault)) from None
    reach.note_uses(moment)
    for watcher in watchers:
        watcher(kernel, result, reach.touched)


def launch(kernel, x, y, z, stream, function, packed, launch_facts, on_entry, on_exit, *args):
    grid, stream = (x, y, z), streams[stream]
    if any(size > most for size, most in zip(grid, _MOST_BLOCKS, strict=True)):
        raise breach(f"CUDA refuses the grid {grid} of {kernel.name}")
    if 0 in grid:
        return
    values = [*flattened(kernel, tuple(kernel.src.signature.values()), args), 0, 0]  # no scratch
    work = partial(execute, kernel, stream.device_index, grid, values)
    # A graph keeps these addresses from being used again, so that it notices when they are freed.
    stream.submit(work, "launches", blocks_at(values) if stream.capture else ())


def blocks_at(values):
    starts = sorted(blocks)
    nearest = [(x, blocks.get(starts[bisect_right(starts, x) - 1])) for x in values]
    return [block for x, block in nearest if block and 0 <= x - block.start < block.size]


def flattened(kernel, kind, value):
    if isinstance(kind, tuple):
        for pair in zip(kind, value, strict=True):
            yield from flattened(kernel, *pair)
    elif isinstance(value, torch.Tensor):
        with torch._C.DisableTorchFunction():
            if value.numel() and not block_of(value):
                raise breach(f"{kernel.name} was given a tensor in pageable RAM")
            address = value.data_ptr()
        yield address
    elif kind != "constexpr":
        yield value


def load(kernel):
    if kernel.function is None:
        if kernel.metadata.shared > SHARED_BYTES[card.target]:
            raise OutOfResources(kernel.metadata.shared, SHARED_BYTES[card.target], "shared memory")
        kernel._run, kernel.function = partial(launch, kernel), kernel.name
        loaded.append(kernel)


@cache
def program_of(kernel):
    return Program(kernel.asm["ptx"])


def install():
    triton.runtime.driver.set_active(Driver())
    CompiledKernel._init_handles = load
