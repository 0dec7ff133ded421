"""Refusing a prompt that RAM cannot hold, before any layer has read a token of it."""

from collections import Counter
from collections.abc import Iterable, Sequence

import torch

from .._base.ram import check_free_ram, check_ram
from ..kernels.layout import sealed_groups
from .arena import Arena, arena_for
from .stream import KVStream


def check_room(
    streams: Iterable[KVStream], cells: Sequence[int], device: torch.device, decodes: bool
) -> None:
    """Raises MemoryError unless the streams can all grow to so many `cells` in each row.

    On a CPU, a stream that then `decodes` has its pools in RAM too. They are made only once the
    prompt has been read, which would be a late time to refuse. Nothing is allocated here.
    """
    groups, pool_bytes = Counter[Arena](), 0
    for stream in streams:
        options, layer = stream._options, stream._layer if stream._rows else None
        if layer and len(layer.store.groups) == len(cells):
            arena, slots = layer.store.arena, layer.pool.data.shape[2]
            groups[arena] += sum(layer.store.missing(*row) for row in enumerate(cells))
        else:
            layout = options.layout(stream._head_dim, stream._latent)
            arena, slots = arena_for(layout, stream._kv_heads, device), 0
            groups[arena] += sum(map(sealed_groups, cells))
        if decodes and arena.device.type == "cpu":
            wanted = (min(count // options.page, options.slots) for count in cells)
            added = sum(max(count - slots, 0) for count in wanted)
            pool_bytes += added * arena.heads * arena.layout.page_bytes
    group_bytes = sum(arena.shortfall(count) for arena, count in groups.items())
    check_free_ram(pool_bytes + group_bytes)
    check_ram(group_bytes)
