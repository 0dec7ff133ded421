"""The bytes that a layer would hold, in RAM and on the device."""

import torch

from .._base.options import Options
from ..kernels.buffers import Step
from ..kernels.layout import round_up, sealed_groups
from .equal_rows import EqualRows
from .layer import LayerShape
from .store import GROWTH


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
