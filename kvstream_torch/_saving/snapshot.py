"""One stream's state, to and from an archive. The sketch is rebuilt, and the pool starts empty."""

from typing import Any

import torch

from .._base.options import Options
from .._base.tensors import DTYPES, synchronize
from .._stream.arena import runs
from .._stream.engine import Engine
from ..kernels.layout import FIRST, WINDOW, first_recent, sealed_groups
from ..kernels.policy import FORECAST
from .archive import Archive, DamagedError, Entry


def snapshot(engine: Engine, prefix: str, entries: dict[str, Entry]) -> dict[str, Any]:
    """Adds views of the engine's tensors to `entries`, and returns the rest of its state."""
    store, layout = engine.store, engine.store.layout
    sealed = [sealed_groups(cells) for cells in store.cells()]
    synchronize(store.device)
    heads, pages = store.window.shape[1], max(sealed) * layout.group_pages
    entries[f"{prefix}.window"] = Entry.of(store.window)
    entries[f"{prefix}.counts"] = Entry.of(store.counts[:, : store.length + 1])
    entries[f"{prefix}.history"] = Entry.of(torch.stack(engine.selector.histories)[..., :pages])
    if engine.pool.policy == FORECAST:
        entries[f"{prefix}.forecast"] = Entry.of(engine.pool.scores[..., :pages])
    for row, count in enumerate(sealed):
        stretches = list(runs(store.groups[row][:count]))
        entries[f"{prefix}.pages.{row}"] = Entry(
            torch.uint8,
            (count, heads, layout.group_pages, layout.page_bytes),
            [chunk.pages[span] for chunk, span in stretches],
        )
        entries[f"{prefix}.headers.{row}"] = Entry(
            torch.uint8,
            (count, heads, layout.sketch_at),
            [chunk.digests[span, :, : layout.sketch_at] for chunk, span in stretches],
        )
    return {
        "heads": heads,
        "head_dim": layout.head_dim,
        "dtype": str(store.window.dtype).removeprefix("torch."),
        "raw_from": store.raw_from,
        "forecast": engine.pool.policy == FORECAST,
    }


def restore(
    archive: Archive, prefix: str, state: dict[str, Any], options: Options, device: torch.device
) -> Engine:
    """Kernels trust their buffers, so everything that steers an address is checked here."""
    heads, head_dim, dtype = state["heads"], state["head_dim"], DTYPES[state["dtype"]]
    if type(heads) is not int or type(head_dim) is not int or min(heads, head_dim) < 1:
        raise DamagedError("its head sizes are impossible")
    layout = options.layout(head_dim)
    window = archive.tensor(f"{prefix}.window", dtype, None, heads, 2, WINDOW, layout.width)
    counts = archive.tensor(f"{prefix}.counts", torch.int32, batch := len(window), None)
    if not counts.numel() or counts[:, 0].any() or (counts.diff() & ~1).any():
        raise DamagedError("its lengths are impossible")
    length, cells = counts.shape[1] - 1, counts[:, -1].tolist()
    raw_from = [
        min(max(cell, FIRST), first_recent(n))
        for cell, n in zip(state["raw_from"], cells, strict=False)
    ]
    if len(raw_from) != batch or any(type(cell) is not int for cell in raw_from):
        raise DamagedError("its window is impossible")

    engine = Engine(options, (batch, heads, head_dim), dtype, device)
    store = engine.store
    store.length, store.padding, store.raw_from = length, [length - n for n in cells], raw_from
    engine.reserve(max(length, 1))
    store.window.copy_(window)
    store.counts[:, : length + 1] = counts
    store.lengths.fill_(length)
    for row, count in enumerate(map(sealed_groups, cells)):
        shape = (count, heads, layout.group_pages, layout.page_bytes)
        pages = archive.sliced(f"{prefix}.pages.{row}", torch.uint8, *shape)
        headers = archive.tensor(
            f"{prefix}.headers.{row}", torch.uint8, *shape[:2], layout.sketch_at
        )
        first = 0
        for chunk, span in runs(store.groups[row][:count], 64):
            end = first + span.stop - span.start
            chunk.pages[span] = pages[first:end]
            chunk.digests[span, :, : layout.sketch_at] = headers[first:end]
            first = end
        if count:
            store.kernels.sketch(store, row, 0, count)

    history = archive.tensor(f"{prefix}.history", torch.int64, None, batch, heads, None)
    if not 0 < len(history) <= 1024:
        raise DamagedError("its selections are impossible")
    engine.selector.histories = [_fitted(bits, engine.selector.histories[0]) for bits in history]
    if state["forecast"] and engine.pool.policy == FORECAST:
        scores = archive.tensor(f"{prefix}.forecast", torch.float32, batch, heads, None)
        engine.pool.scores = _fitted(scores.nan_to_num(0).clamp(0, 1).abs(), engine.pool.scores)
    return engine


def _fitted(saved: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    fitted = torch.zeros_like(like)
    fitted[..., : saved.shape[-1]] = saved[..., : like.shape[-1]]
    return fitted
