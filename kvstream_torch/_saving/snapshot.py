"""One stream's state, to and from an archive. The sketch is rebuilt, and the pool starts empty."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._base.tensors import DTYPES
from .._stream.arena import shared_prefix
from .._stream.snapshot import Snapshot, imported
from ..kernels.layout import FIRST, Q4, WINDOW, first_recent, sealed_groups
from .archive import Archive, DamagedError, Entry

if TYPE_CHECKING:
    from .._stream.stream import KVStream


def snapshot(stream: "KVStream", prefix: str, entries: dict[str, Entry]) -> dict[str, Any] | None:
    """Adds views of the stream's tensors to `entries`, and returns the rest of its state."""
    if not (rows := stream._snapshots()):
        return None
    first = rows[0]
    layout, heads = first.layout, len(first.window)
    pages = max(len(row.groups) for row in rows) * layout.group_pages

    def stacked(parts: list[Any], dim: int) -> Entry:
        return Entry.of(
            torch.stack([pad(part, (0, pages - part.shape[-1])) for part in parts], dim)
        )

    entries[f"{prefix}.window"] = Entry.of(torch.stack([row.window for row in rows]))
    entries[f"{prefix}.counts"] = Entry.of(pad(stream._real().cumsum(1).int(), (1, 0)))
    entries[f"{prefix}.history"] = stacked([row.history for row in rows], 1)
    if first.forecast is not None:
        entries[f"{prefix}.forecast"] = stacked([row.forecast for row in rows], 0)
    shares = _shares(rows)
    for number, (row, (_, shared)) in enumerate(zip(rows, shares, strict=True)):
        pieces, count = row.pieces(shared), len(row.groups) - shared
        entries[f"{prefix}.pages.{number}"] = Entry(
            torch.uint8,
            (count, heads, layout.group_pages, layout.page_bytes),
            [piece[0] for piece in pieces],
        )
        entries[f"{prefix}.headers.{number}"] = Entry(
            torch.uint8, (count, heads, layout.header_bytes), [piece[1] for piece in pieces]
        )
    return {
        "heads": heads,
        "head_dim": layout.head_dim,
        "dtype": str(first.window.dtype).removeprefix("torch."),
        "raw_from": [row.raw_from for row in rows],
        "forecast": first.forecast is not None,
        "shares": shares,
    }


def _shares(rows: Sequence[Snapshot]) -> list[tuple[int, int]]:
    """For each row, the earlier row with which it shares the most leading groups, and how many."""
    shares = []
    for number, row in enumerate(rows):
        counts = [shared_prefix(row.groups, earlier.groups) for earlier in rows[:number]] or [0]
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
    layout = stream._options.layout(head_dim)
    window = archive.tensor(f"{prefix}.window", dtype, None, heads, 2, WINDOW, layout.width)
    counts = archive.tensor(f"{prefix}.counts", torch.int32, batch := len(window), None)
    if not counts.numel() or counts[:, 0].any() or (counts.diff() & ~1).any():
        raise DamagedError("its lengths are impossible")
    cells = counts[:, -1].tolist()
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
    # Neither can be wrong in a way that harms: one sways the selector, and one the evictions.
    history = archive.tensor(f"{prefix}.history", torch.int64, None, batch, heads, None)
    if not 0 < len(history) <= 1024:
        raise DamagedError("its selections are impossible")
    scores: Tensor | None = None
    if state["forecast"]:
        scores = archive.tensor(f"{prefix}.forecast", torch.float32, batch, heads, None)
        scores = scores.nan_to_num(0).clamp(0, 1).abs()

    rows: list[Snapshot] = []
    for row, (source, shared) in enumerate(shares):
        count, shape = sealed[row] - shared, (heads, layout.group_pages, layout.page_bytes)
        stored = archive.sliced(f"{prefix}.pages.{row}", torch.uint8, count, *shape)
        size = layout.header_bytes if archive.version > 1 or layout.key_codec == Q4 else 0
        headers = archive.tensor(f"{prefix}.headers.{row}", torch.uint8, count, heads, size)
        headers = pad(headers, (0, layout.header_bytes - size))  # version 1 levelled only q4
        spans = (slice(first, min(first + 64, count)) for first in range(0, count, 64))
        rows.append(
            imported(
                stream._options,
                head_dim,
                device,
                cells=cells[row],
                raw_from=raw_from[row],
                window=window[row],
                history=history[:, row],
                forecast=None if scores is None else scores[row],
                shared=rows[source].groups[:shared] if shared else (),
                pieces=[(stored[span], headers[span]) for span in spans],
            )
        )
    stream._hold(rows, counts.diff() > 0)


def _may_share(sealed: list[int], row: int, share: Sequence[Any]) -> bool:
    if len(share) != 2 or any(type(number) is not int for number in share):
        return False
    source, count = share
    return 0 <= source < max(row, 1) and 0 <= count <= (row and min(sealed[row], sealed[source]))
