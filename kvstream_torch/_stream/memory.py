"""The bytes that streams hold, and those that a layer would hold. Both are (host, device)."""

from collections.abc import Iterable

import torch

from .._base.options import Options
from ..kernels.buffers import Step
from ..kernels.layout import round_up, sealed_groups
from .equal_rows import EqualRows
from .layer import LayerShape
from .store import GROWTH
from .stream import KVStream


def held_blocks(streams: Iterable[KVStream]) -> dict[object, int]:
    """Host and device bytes together, by what owns them. Streams that share memory share keys."""
    blocks: dict[object, int] = {}
    for rows in filter(None, (stream._rows for stream in streams)):
        store = rows.layer.store
        size = store.arena.host_bytes + store.arena.device_bytes
        blocks |= dict.fromkeys(set().union(*store.groups), size)
        blocks[rows] = rows.layer.own_bytes() + rows.own_bytes()
    return blocks


def planned_bytes(
    options: Options,
    kv_heads: int,
    head_dim: int,
    query_heads: int,
    dtype: torch.dtype,
    batch: int,
    tokens: int,
    pinned: bool = False,
    latent: int = 0,
) -> tuple[int, int]:
    """What `stats()` reports once unpadded rows that share nothing have decoded up to `tokens`.

    It measures one row's real buffers on the meta device. RAM is `pinned` when the device is a GPU,
    and the end of each pinned chunk is then too short for a group.
    """
    meta, room = torch.device("meta"), round_up(tokens, GROWTH)
    shape = LayerShape(options, kv_heads, head_dim, dtype, meta, latent)
    rows = EqualRows(shape, 1)
    layer, arena, groups = rows.layer, rows.layer.store.arena, sealed_groups(room)
    layer.widen(room)
    layer.fit()
    rows.positions.set_capacity(0, room)
    layer.selector.buffers(Step(torch.empty(1, 3, device=meta)), query_heads // kv_heads)
    host = batch * groups * arena.host_bytes
    if pinned:
        size = arena.pinned_bytes(batch * groups)
        host = host * size // (size - size % arena.host_bytes)
    return host, batch * (layer.own_bytes() + rows.own_bytes() + groups * arena.device_bytes)
