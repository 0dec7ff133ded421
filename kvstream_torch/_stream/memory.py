"""The bytes that streams hold, and those that a stream would hold. Both are (host, device)."""

from collections.abc import Iterable

import torch

from .._base.options import Options
from ..kernels.backend import load_kernels
from ..kernels.layout import round_up, sealed_groups
from .engine import Engine
from .store import GROWTH, Store
from .stream import KVStream


def held_bytes(streams: Iterable[KVStream]) -> tuple[int, int]:
    """What `stats()` would sum to, if the memory that the streams share were counted once."""
    engines = {stream._engine for stream in streams if stream._engine}
    chunks = set().union(*(engine.store.arena.references for engine in engines))
    own = sum(engine.device_bytes() for engine in engines)
    return sum(c.host_bytes for c in chunks), own + sum(c.device_bytes for c in chunks)


def held_blocks(streams: Iterable[KVStream]) -> dict[object, int]:
    """Host and device bytes together, by what owns them. Streams that share memory share keys."""
    engines = [stream._engine for stream in streams if stream._engine]
    chunks = (chunk for engine in engines for chunk in engine.store.arena.references)
    blocks: dict[object, int] = {chunk: chunk.host_bytes + chunk.device_bytes for chunk in chunks}
    return blocks | {engine: engine.device_bytes() for engine in engines}


def planned_bytes(
    options: Options,
    kv_heads: int,
    head_dim: int,
    query_heads: int,
    dtype: torch.dtype,
    batch: int,
    tokens: int,
    pinned: bool = False,
) -> tuple[int, int]:
    """What `stats()` reports once unpadded rows that share nothing have decoded up to `tokens`.

    It measures the real buffers on the meta device. RAM is `pinned` when the device is a GPU.
    """
    meta, room = torch.device("meta"), round_up(tokens, GROWTH)
    layout = options.layout(head_dim)
    store = Store(layout, load_kernels("reference"), (batch, kv_heads), dtype, meta)
    engine, store.arena.pinned = Engine(options, store), pinned
    store.journal.run(store.widen, room)
    engine.selector.fit()
    engine.selector.buffers(query_heads // kv_heads, 1)
    engine.pool.fit(store.pages)
    host, device, missing = 0, engine.device_bytes(), batch * sealed_groups(room)
    while missing > 0:  # chunks of the largest size, then the last one
        size = store.arena.chunk_bytes(missing)
        chunk = store.arena.lay_out(torch.empty(size, dtype=torch.uint8, device=meta))
        count = max(missing // len(chunk.pages), 1)
        host, device = host + count * chunk.host_bytes, device + count * chunk.device_bytes
        missing -= count * len(chunk.pages)
    return host, device
