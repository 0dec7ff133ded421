"""A model of a launch's time on an RTX 4090. No GPU has calibrated it.

It takes scheduling to be perfect and the instruction cache to be warm, so it is optimistic. What an
instruction costs is in ptx/opcodes.py, and what a load costs in launches.py.
"""

from collections import Counter
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from .binaries import facts_of
from .launches import DRAM, HOST, program_of, watchers

SMS, CYCLES_PER_US = 128, 2500
DRAM_BYTES_PER_US, BUS_BYTES_PER_US = 1e6, 25e3
LAUNCH_US = 1.5  # between two kernels of a CUDA graph
_SM_REGISTERS, _SM_WARPS, _SM_SHARED_BYTES, _SM_SCHEDULERS = 65536, 48, 102400, 4


class Launch(NamedTuple):
    name: str
    blocks: int
    barriers: int  # in its longest block
    dram_bytes: int
    bus_bytes: int
    microseconds: float
    hottest: list  # the lines at which most of its time ends, with their shares


@contextmanager
def timing(copies=1):
    """Yields a list that gains each `Launch`, as if its blocks and bytes came `copies` times."""
    launches = []
    watchers.append(lambda *seen: launches.append(_modelled(*seen, copies)))
    try:
        yield launches
    finally:
        watchers.pop()


def _modelled(kernel, result, touched, copies):
    """The longest of: the blocks, dealt out to the SMs; an SM's busiest pipe; and DRAM's bytes."""
    warps, blocks = kernel.metadata.num_warps, np.tile(result.blocks, copies)
    at_once = min(
        _SM_REGISTERS // (32 * warps * facts_of(kernel)["registers"]),
        _SM_WARPS // warps,
        _SM_SHARED_BYTES // (kernel.metadata.shared + 1024),
    )
    ends, busy = np.zeros(SMS * at_once), np.zeros((SMS, blocks["busy"].shape[1]))
    bus_ends = 0
    for block in blocks:
        place = ends.argmin()
        if block["bus_bytes"]:  # it does nothing until they have come, after earlier blocks' bytes
            crossing = block["bus_bytes"] / BUS_BYTES_PER_US * CYCLES_PER_US
            ends[place] = bus_ends = max(ends[place], bus_ends) + crossing
        ends[place] += block["cycles"]
        busy[place % SMS] += block["busy"] / _SM_SCHEDULERS
    moved, lines = Counter(), Counter()
    for each in touched:
        moved[each.region.latency] += copies * each.region.bytes
    for line, cycles in zip(program_of(kernel).lines, result.profile, strict=True):
        lines[line.rpartition(" ")[2]] += cycles / result.profile.sum()
    computing = max(ends.max(), busy.max()) / CYCLES_PER_US
    longest = max(computing, moved[DRAM] / DRAM_BYTES_PER_US)
    counts = len(blocks), int(blocks["barriers"].max()), moved[DRAM], moved[HOST]
    return Launch(kernel.name.lstrip("_"), *counts, LAUNCH_US + longest, lines.most_common(3))
