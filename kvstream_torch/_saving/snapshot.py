"""One stream's state, to and from an archive. The sketch is rebuilt, and the pool starts empty."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._base.tensors import DTYPES, synchronize, working_on
from .._stream.arena import runs, shared_prefix
from .._stream.engine import Engine
from .._stream.store import GROWTH, Store
from ..kernels.buffers import SealedGroup
from ..kernels.layout import FIRST, Q4, WINDOW, first_recent, round_up, sealed_groups
from ..kernels.policy import FORECAST
from .archive import Archive, DamagedError, Entry

if TYPE_CHECKING:
    from .._stream.stream import KVStream


def snapshot(stream: "KVStream", prefix: str, entries: dict[str, Entry]) -> dict[str, Any] | None:
    """Adds views of the stream's tensors to `entries`, and returns the rest of its state."""
    if not (engine := stream._engine):
        return None
    store, layout = engine.store, engine.store.layout
    with working_on(store.device):
        store.sequences.synchronize()
        synchronize(store.device)
        sealed = store.sealed()
        heads, pages = store.window.shape[1], max(map(len, sealed)) * layout.group_pages
        history = torch.stack(engine.selector.histories)[..., :pages]
    entries[f"{prefix}.window"] = Entry.of(store.window)
    entries[f"{prefix}.counts"] = Entry.of(store.counts[:, : store.sequences.length + 1])
    entries[f"{prefix}.history"] = Entry.of(history)
    if engine.pool.policy == FORECAST:
        entries[f"{prefix}.forecast"] = Entry.of(engine.pool.scores[..., :pages])
    shares = _shares(sealed)
    for row, (groups, (_, shared)) in enumerate(zip(sealed, shares, strict=True)):
        stretches, count = list(runs(groups[shared:])), len(groups) - shared
        entries[f"{prefix}.pages.{row}"] = Entry(
            torch.uint8,
            (count, heads, layout.group_pages, layout.page_bytes),
            [chunk.pages[span] for chunk, span in stretches],
        )
        entries[f"{prefix}.headers.{row}"] = Entry(
            torch.uint8,
            (count, heads, layout.header_bytes),
            [chunk.digests[span, :, : layout.header_bytes] for chunk, span in stretches],
        )
    return {
        "heads": heads,
        "head_dim": layout.head_dim,
        "dtype": str(store.window.dtype).removeprefix("torch."),
        "raw_from": store.raw_from,
        "forecast": engine.pool.policy == FORECAST,
        "shares": shares,
    }


def _shares(rows: Sequence[Sequence[SealedGroup]]) -> list[tuple[int, int]]:
    """For each row, the earlier row with which it shares the most leading groups, and how many."""
    shares = []
    for row, groups in enumerate(rows):
        counts = [shared_prefix(groups, earlier) for earlier in rows[:row]] or [0]
        shares.append((counts.index(max(counts)), max(counts)))
    return shares


def restore(
    stream: "KVStream",
    archive: Archive,
    prefix: str,
    state: dict[str, Any] | None,
    device: torch.device,
) -> None:
    """Fills an unused stream, or leaves it so. Kernels trust their buffers, so everything that
    steers an address is checked here."""
    if state is None:
        return
    heads, head_dim, dtype = state["heads"], state["head_dim"], DTYPES[state["dtype"]]
    if type(heads) is not int or type(head_dim) is not int or min(heads, head_dim) < 1:
        raise DamagedError("its head sizes are impossible")
    width = stream._options.layout(head_dim).width
    window = archive.tensor(f"{prefix}.window", dtype, None, heads, 2, WINDOW, width)
    stream._adopt_shape(heads, head_dim)
    with working_on(device):
        engine = Engine.empty(stream._options, (len(window), heads, head_dim), dtype, device)
        engine.store.window.copy_(window)
        engine.store.journal.run(_restore_store, engine.store, archive, prefix, state)
        _restore_selections(engine, archive, prefix, state["forecast"])
    stream._adopt(engine)


def _restore_store(store: Store, archive: Archive, prefix: str, state: dict[str, Any]) -> None:
    counts = archive.tensor(f"{prefix}.counts", torch.int32, batch := len(store.window), None)
    if not counts.numel() or counts[:, 0].any() or (counts.diff() & ~1).any():
        raise DamagedError("its lengths are impossible")
    length, cells = counts.shape[1] - 1, counts[:, -1].tolist()
    raw_from = [
        min(max(cell, FIRST), first_recent(n))
        for cell, n in zip(state["raw_from"], cells, strict=False)
    ]
    if len(raw_from) != batch or any(type(cell) is not int for cell in raw_from):
        raise DamagedError("its window is impossible")
    sealed = [sealed_groups(count) for count in cells]
    shares = state["shares"] if archive.version > 1 else [(0, 0)] * batch
    if len(shares) != batch or not all(_may_share(sealed, *item) for item in enumerate(shares)):
        raise DamagedError("its shared pages are impossible")

    own = [count - shared for count, (_, shared) in zip(sealed, shares, strict=True)]
    layout, heads = store.layout, store.window.shape[1]
    stored = [
        archive.sliced(
            f"{prefix}.pages.{row}",
            torch.uint8,
            count,
            heads,
            layout.group_pages,
            layout.page_bytes,
        )
        for row, count in enumerate(own)
    ]
    store.widen(round_up(length, GROWTH))
    store.sequences.extend(counts[:, 1:])
    store.adopt_groups(shares, own)
    store.raw_from = raw_from
    for row, ((_, shared), count) in enumerate(zip(shares, own, strict=True)):
        size = layout.header_bytes if archive.version > 1 or layout.key_codec == Q4 else 0
        headers = archive.tensor(f"{prefix}.headers.{row}", torch.uint8, count, heads, size)
        headers = pad(headers, (0, layout.header_bytes - size))  # version 1 levelled only q4
        first = 0
        for chunk, span in runs(store.groups[row][shared:]):
            end = first + span.stop - span.start
            chunk.pages[span] = stored[row][first:end]
            chunk.digests[span, :, : layout.header_bytes] = headers[first:end]
            first = end
        if count:
            store.kernels.sketch(store, row, shared, count)


def _may_share(sealed: list[int], row: int, share: Sequence[Any]) -> bool:
    if len(share) != 2 or any(type(number) is not int for number in share):
        return False
    source, count = share
    return 0 <= source < max(row, 1) and 0 <= count <= (row and min(sealed[row], sealed[source]))


def _restore_selections(engine: Engine, archive: Archive, prefix: str, forecast: bool) -> None:
    """Neither can be wrong in a way that harms: one sways the selector, and one the evictions."""
    shape, pages = engine.store.lengths.shape, engine.store.pages
    history = archive.tensor(f"{prefix}.history", torch.int64, None, *shape, None)
    if not 0 < len(history) <= 1024:
        raise DamagedError("its selections are impossible")
    engine.selector.histories = [_fitted(bits, pages, engine.store.device) for bits in history]
    if forecast and engine.pool.policy == FORECAST:
        scores = archive.tensor(f"{prefix}.forecast", torch.float32, *shape, None)
        scores = scores.nan_to_num(0).clamp(0, 1).abs()
        engine.pool.scores = _fitted(scores, pages, engine.store.device)


def _fitted(saved: Tensor, pages: int, device: torch.device) -> Tensor:
    fitted = saved.new_zeros(*saved.shape[:-1], pages, device=device)
    fitted[..., : saved.shape[-1]] = saved[..., :pages]
    return fitted
