"""A prefix held as sealed groups alone, for an owner that cannot afford a window for each prefix.

Such a prefix resumes at any length that its groups cover. Its newest cells then come back decoded
from their pages, as after a long rollback. Nothing here waits for the device.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._base.tensors import fetched, working_on
from ..kernels.layout import FIRST, GROUP, first_recent, round_up, sealed_groups
from .arena import Group
from .layer import Layer
from .snapshot import Snapshot
from .store import Store, addresses_of
from .window import read_raw, rewind


def groups_covering(cells: int) -> int:
    """How many groups hold a part of a sequence's first cells."""
    return round_up(max(cells - FIRST, 0), GROUP) // GROUP


def first_cells(layer: Layer, row: int) -> Tensor:
    """[H, 2, FIRST, width] in RAM: the cells that belong to no group."""
    with working_on(layer.shape.device):
        return fetched(layer.store.window[row, :, :, :FIRST])


def sealed_prefix(layer: Layer, row: int, cells: int, wanted: int) -> tuple[Group, ...]:
    """The groups that cover the first `wanted` of a row's `cells`. Those that the row has sealed
    are shared, and the others are sealed now from its window. The row does not change."""
    store, total = layer.store, groups_covering(wanted)
    shared = store.share(row, min(sealed_groups(cells), total))
    if not (count := total - len(shared)):
        return shared
    with working_on(store.device):
        window, start = store.window[row], first_recent(cells)
        kv = window.new_empty(store.heads, 2, count * GROUP, window.shape[3])
        held = min(cells - start, count * GROUP)
        read_raw(window, start, kv[:, :, :held])
        # Repeats fill the last group. Zeros would skew the statistics that its keys are coded by.
        last = (count - 1) * GROUP
        if absent := count * GROUP - held:
            repeated = last + torch.arange(absent, device=kv.device) % (held - last)
            kv[:, :, held:] = kv[:, :, repeated]
        shape = 1, store.heads
        scratch = Store(store.layout, store.tuned, shape, window.dtype, store.device)
        first = scratch.continue_after(shared, count)
        scratch.kernels.seal(scratch, 0, first, kv)
        scratch.kernels.sketch(scratch, 0, first, count)
    return shared + scratch.groups[0][first:]


def resumed(layer: Layer, first: Tensor, groups: Sequence[Group], cells: int) -> Snapshot:
    """The reverse of `first_cells` and `sealed_prefix`, for at least FIRST cells."""
    store, shared = layer.store, tuple(groups[: sealed_groups(cells)])
    with working_on(store.device):
        window = torch.zeros_like(store.window[0])
        window[:, :, :FIRST].copy_(first, non_blocking=True)
        return Snapshot(
            layout=store.layout,
            device=store.device,
            cells=cells,
            raw_from=rewind(window, groups, cells, cells, cells),
            groups=shared,
            addresses=addresses_of(shared) if shared else store.table.new_empty(0, 2),
            window=window,
            history=store.table.new_empty(1, store.heads, 0),
            forecast=None,
        )
