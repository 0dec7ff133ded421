"""Bringing the pages that a batch of tiles chose onto the device: each once, in bounded pieces.

A piece is a range of pages for some heads. One is staged on a second stream while the tiles attend
to the one before it. A long past has a single head in each piece, so that a launch reads and writes
only that head's running softmaxes.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ..buffers import StoreBuffers
from ..layout import Layout
from ..tiles import TilePages, Tiles
from .codec import decode
from .common import block_width, header_address, page_address, tuning
from .launch import entry
from .softmax import narrow

_PIECE_BYTES = 2**25  # decoded; two pieces are held at once
# Enough reads in flight to cover the bus's latency, on few enough multiprocessors to leave
# attention the others.
_PROGRAMS, _PROGRAM_VALUES = 32, 8192
_MOST_CHANNELS = 512  # decoded at once


class Piece(NamedTuple):
    heads: range
    number: int  # among its heads' pieces. Each but the last has the same number of pages
    staged: Tensor  # [heads, cells, parts, width]; only the chosen pages are filled


def parts_of(shape: Layout) -> int:
    """A cell is staged as its key and its value. A latent's key holds both."""
    return 1 if shape.latent else 2


def piece_pages(store: StoreBuffers, dtype: torch.dtype) -> int:
    """The pages that fit in a piece, over all its heads."""
    shape = store.layout
    return max(_PIECE_BYTES // (parts_of(shape) * shape.page * shape.width * dtype.itemsize), 1)


def for_each_piece(
    store: StoreBuffers,
    tiles: Tiles,
    chosen: TilePages,
    dtype: torch.dtype,
    attend: Callable[[Piece], None],
) -> None:
    """Calls `attend` for each piece. Its launches may read the piece until the next call's."""
    shape, heads, device = store.layout, len(chosen.counts), chosen.counts.device
    room = min(piece_pages(store, dtype), tiles.pages)
    together, numbers = min(piece_pages(store, dtype) // room, heads), -(-tiles.pages // room)
    wanted, counts = _wanted_pages(chosen, numbers, room)
    places = [(first, number) for first in range(0, heads, together) for number in range(numbers)]
    size = min(len(places), 2), together, room * shape.page, parts_of(shape), shape.width
    buffers, table = torch.empty(size, dtype=dtype, device=device).unbind(), store.table[tiles.row]
    pieces = [
        Piece(range(first, min(first + together, heads)), number, buffers[index % len(buffers)])
        for index, (first, number) in enumerate(places)
    ]
    streams, width = torch.get_device_module(device), min(block_width(shape), _MOST_CHANNELS)
    main, side = streams.current_stream(device), _side_stream(device)
    cells = max(_PROGRAM_VALUES // width, 16)

    def stage(piece: Piece) -> None:
        side.wait_stream(main)  # for the lists and new pages, and the last reader of this buffer
        with streams.stream(side):
            _stage[(-(-_PROGRAMS // len(piece.heads)), len(piece.heads))](
                *(table, wanted, counts, piece.staged, piece.heads.start, piece.number, numbers),
                *(room, shape, cells, width),
                **tuning(8, 255),
            )

    try:
        stage(pieces[0])
        for index, piece in enumerate(pieces):
            main.wait_stream(side)
            if index + 1 < len(pieces):
                stage(pieces[index + 1])
            attend(piece)
    except BaseException:
        main.wait_stream(side)  # before torch gives the buffers' memory to another tensor
        raise


@cache
def _side_stream(device: torch.device) -> Any:
    """For the current device, which is the layer's. It has a high priority, so that its few
    programs do not queue behind attention's many."""
    return torch.get_device_module(device).Stream(priority=-1)


def _wanted_pages(chosen: TilePages, numbers: int, room: int) -> tuple[Tensor, Tensor]:
    """int32 [H, numbers, room], with a piece's chosen pages first, and how many they are."""
    listed = chosen.pages.flatten(1).clamp(max=numbers * room).long()  # the padding lands past them
    flags = listed.new_zeros(len(listed), numbers * room + 1, dtype=torch.uint8)
    flags = flags.scatter_(1, listed, 1)[:, :-1].unflatten(1, (numbers, room))
    flags = flags.expand(len(chosen.counts), -1, -1)
    order = flags.argsort(dim=2, descending=True, stable=True)
    return order.int().contiguous(), flags.sum(2, dtype=torch.int32).contiguous()


@entry(unaligned=["table"])
def _stage(
    table: tl.tensor,
    wanted: tl.tensor,
    counts: tl.tensor,
    staged: tl.tensor,
    first_head: int,
    number: int,
    numbers: int,
    room: int,
    L: tl.constexpr,
    CELLS: tl.constexpr,
    BLOCK_W: tl.constexpr,
) -> None:
    """Decodes a piece's wanted pages straight from RAM."""
    WIDTH: tl.constexpr = L.width
    ROW: tl.constexpr = WIDTH if L.latent else 2 * WIDTH
    head = (first_head + tl.program_id(1)).to(tl.int64)
    wanted += (head * numbers + number) * room
    staged += tl.program_id(1) * room * (L.page * ROW)
    start, end = tl.program_id(0) * CELLS, tl.load(counts + head * numbers + number) * L.page
    while start < end:
        index = start + tl.arange(0, CELLS)
        valid, within = index < end, index % L.page
        place = tl.load(wanted + index // L.page, valid, 0)
        page = number * room + place
        pages = page_address(table, head, page, valid, L)
        headers = header_address(table, head, page // L.group_pages, valid, L)
        for first in tl.static_range(0, WIDTH, BLOCK_W):
            channel = first + tl.arange(0, BLOCK_W)[None, :]
            if not L.latent:  # both are read before either is written
                values = decode(pages, within, headers, valid, first, L, True, BLOCK_W)
            keys = decode(pages, within, headers, valid, first, L, False, BLOCK_W)
            rows = staged + (place * L.page + within)[:, None] * ROW + channel
            inside = valid[:, None] & (channel < L.width)
            tl.store(rows, narrow(keys, staged.dtype.element_ty), inside)
            if not L.latent:
                tl.store(rows + L.width, narrow(values, staged.dtype.element_ty), inside)
        start += tl.num_programs(0) * CELLS
