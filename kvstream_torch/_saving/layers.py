"""One streamed layer's sequences, to and from an archive. Every file format goes through here.

Nothing here knows the core, which turns `SequenceData` into its own snapshots and back. So reading
fails only when a file is damaged, and never for want of a backend or of device memory.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._base.options import Options
from .._base.tensors import DTYPES
from ..kernels.layout import FIRST, GROUP, RING, WINDOW, Layout, first_recent, sealed_groups
from .archive import Archive, ParseError, TensorParts

# Consecutive groups: their pages [n, H, group_pages, page_bytes] and headers [n, H, header_bytes].
Piece = tuple[Tensor, Tensor]
Tensors = dict[str, TensorParts]


@dataclass(frozen=True)
class SequenceData:
    """One sequence in one layer, as plain tensors. The sketch is left out: it can be rebuilt."""

    layout: Layout
    cells: int
    raw_from: int  # earlier cells have been overwritten in the window's ring
    window: Tensor  # [H, 2, WINDOW, width]
    history: Tensor  # int64 [readers, H, pages]: the latest selections
    forecast: Tensor | None  # float32 [H, pages]: that policy's scores
    pieces: Sequence[Piece]  # its last sealed groups
    shares: tuple[int, int] = (0, 0)  # an earlier row, and how many leading groups are that row's

    def enough_for(self, cells: int) -> "SequenceData":
        """As much as a cut to `cells` reads, which gives the same bits as a cut of the whole. It is
        good for nothing else. The caller supplies its `pieces`."""
        if (length := cells + RING + GROUP) >= self.cells:
            return replace(self, pieces=())
        return replace(self, cells=length, raw_from=first_recent(length), pieces=())


def write_layer(
    rows: Sequence[SequenceData], real: Tensor, prefix: str, tensors: Tensors
) -> dict[str, Any] | None:
    """Adds views of the rows to `tensors`, and returns the layer's description. `real` is bool
    [rows, positions], False for padding."""
    if not rows:
        return None
    first = rows[0]
    pages = max(sealed_groups(row.cells) for row in rows) * first.layout.group_pages

    def stacked(parts: list[Any], dim: int) -> TensorParts:
        if len(parts) == 1 and parts[0].shape[-1] == pages:
            return TensorParts.of(parts[0].unsqueeze(dim))
        padded = [pad(part, (0, pages - part.shape[-1])) for part in parts]
        return TensorParts.of(torch.stack(padded, dim))

    shape = (len(rows), *first.window.shape)
    tensors[f"{prefix}.window"] = TensorParts(first.window.dtype, shape, [r.window for r in rows])
    counts = real.new_zeros(len(rows), 1 + real.shape[1], dtype=torch.int32)
    counts[:, 1:] = real
    tensors[f"{prefix}.counts"] = TensorParts.of(counts.cumsum_(1))
    tensors[f"{prefix}.history"] = stacked([row.history for row in rows], 1)
    if first.forecast is not None:
        tensors[f"{prefix}.forecast"] = stacked([row.forecast for row in rows], 0)
    for number, row in enumerate(rows):
        write_groups(row, row.pieces, prefix, number, tensors)
    return {
        "heads": len(first.window),
        "head_dim": first.layout.head_dim,
        "dtype": str(first.window.dtype).removeprefix("torch."),
        "raw_from": [row.raw_from for row in rows],
        "forecast": first.forecast is not None,
        "shares": [row.shares for row in rows],
    } | ({"latent": first.layout.latent} if first.layout.latent else {})


def write_groups(
    data: SequenceData, pieces: Sequence[Piece], prefix: str, row: int, tensors: Tensors
) -> None:
    layout, size = data.layout, (sum(len(pages) for pages, _ in pieces), len(data.window))
    shapes = (*size, layout.group_pages, layout.page_bytes), (*size, layout.header_bytes)
    for part, (name, shape) in enumerate(zip(("pages", "headers"), shapes, strict=True)):
        views = [piece[part] for piece in pieces]
        tensors[f"{prefix}.{name}.{row}"] = TensorParts(torch.uint8, shape, views)


def read_layer(
    archive: Archive, prefix: str, described: Any, options: Options, elsewhere: int = 0
) -> tuple[list[SequenceData], Tensor | None]:
    """The reverse of `write_layer`, as views of the file. So many leading groups lie `elsewhere`.

    Kernels trust their buffers, so everything that steers an address is checked here."""
    if described is None:
        return [], None
    heads, head_dim, dtype = described["heads"], described["head_dim"], DTYPES[described["dtype"]]
    if type(heads) is not int or type(head_dim) is not int or min(heads, head_dim) < 1:
        raise ParseError("its head sizes are impossible")
    if type(latent := described.get("latent", 0)) is not int or not 0 <= latent <= head_dim:
        raise ParseError("its latent's size is impossible")
    layout = options.layout(head_dim, latent)
    window = archive.tensor(f"{prefix}.window", dtype, None, heads, 2, WINDOW, layout.width)
    counts = archive.tensor(f"{prefix}.counts", torch.int32, batch := len(window), None)
    if not counts.numel() or counts[:, 0].any() or (counts.diff() & ~1).any():
        raise ParseError("its lengths are impossible")
    lengths, raw_from = counts[:, -1].tolist(), described["raw_from"]
    if len(raw_from) != batch or any(type(cell) is not int for cell in raw_from):
        raise ParseError("its window is impossible")
    sealed = [sealed_groups(cells) for cells in lengths]
    shares = described["shares"]
    if len(shares) != batch or not all(_may_share(sealed, *item) for item in enumerate(shares)):
        raise ParseError("its shared pages are impossible")
    # Neither can be wrong in a way that harms: one sways the selector, and one the evictions.
    history = archive.tensor(f"{prefix}.history", torch.int64, None, batch, heads, None)
    if not 0 < len(history) <= 1024:
        raise ParseError("its selections are impossible")
    scores: Tensor | None = None
    if described["forecast"]:
        scores = archive.tensor(f"{prefix}.forecast", torch.float32, batch, heads, None)
        scores = scores.nan_to_num(0).clamp(0, 1).abs()

    rows = []
    for row, (cells, (source, shared)) in enumerate(zip(lengths, shares, strict=True)):
        data = SequenceData(
            layout=layout,
            cells=cells,
            raw_from=min(max(raw_from[row], FIRST), first_recent(cells)),
            window=window[row],
            history=history[:, row],
            forecast=None if scores is None else scores[row],
            pieces=(),
            shares=(source, shared),
        )
        own = read_groups(archive, data, prefix, row, sealed[row] - shared - elsewhere)
        rows.append(replace(data, pieces=[own]))
    return rows, counts.diff() > 0


def read_groups(archive: Archive, data: SequenceData, prefix: str, row: int, count: int) -> Piece:
    layout, heads = data.layout, len(data.window)
    shape = count, heads, layout.group_pages, layout.page_bytes
    pages = archive.tensor(f"{prefix}.pages.{row}", torch.uint8, *shape)
    name, size = f"{prefix}.headers.{row}", layout.header_bytes
    return pages, archive.tensor(name, torch.uint8, count, heads, size)


def _may_share(sealed: list[int], row: int, share: Sequence[Any]) -> bool:
    if len(share) != 2 or any(type(number) is not int for number in share):
        return False
    source, count = share
    return 0 <= source < max(row, 1) and 0 <= count <= (row and min(sealed[row], sealed[source]))
