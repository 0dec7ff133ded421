"""Reading and writing one sequence's cells. Its window is [H, 2, WINDOW, width]: the first cells,
and then a ring of the newest. Nothing here waits for the device."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..kernels.layout import FIRST, GROUP, RING, WINDOW, first_recent, round_up, window_row
from ..kernels.reference.codec import cast, decode_pages
from .arena import Group, pages_and_headers, runs

BATCH_GROUPS = 64  # groups sealed or decoded at once, which bounds temporary memory


def read_raw(window: Tensor, start: int, out: Tensor) -> None:
    """Fills out [H, 2, n, up to width] with the cells from `start` on."""
    for places, cells in _stretches(start, out.shape[2]):
        out[:, :, cells] = window[:, :, places, : out.shape[3]]


def write_raw(window: Tensor, start: int, kv: Tensor) -> None:
    for places, cells in _stretches(start, kv.shape[2]):
        window[:, :, places, : kv.shape[3]] = kv[:, :, cells]


def _stretches(start: int, count: int) -> Iterator[tuple[slice, slice]]:
    """Places in the window, and which of the `count` cells they hold. The ring may wrap."""
    done = 0
    while done < count:
        place = window_row(start + done)
        size = min(count - done, WINDOW - place)
        yield slice(place, place + size), slice(done, done + size)
        done += size


def read_sealed(groups: Sequence[Group], start: int, out: Tensor) -> None:
    """Fills out [H, 2, n, up to width] from the pages of the sealed cells from `start` on."""
    heads, _, wanted, width = out.shape
    first, skip = divmod(start - FIRST, GROUP)
    groups = groups[first : first + round_up(skip + wanted, GROUP) // GROUP]
    for at in range(0, len(groups), BATCH_GROUPS):
        batch, arena = list(runs(groups[at : at + BATCH_GROUPS])), groups[at].chunk.arena
        layout = arena.layout
        ram = torch.cat([c.ram[s].to(out.device, non_blocking=arena.pinned) for c, s in batch])
        digests = torch.cat([chunk.digests[s, :, : layout.sketch_at] for chunk, s in batch])
        pages, headers = pages_and_headers(layout, ram, digests)
        headers = headers.flatten(0, 1).repeat_interleave(layout.group_pages, 0)
        kv = decode_pages(layout, pages.flatten(0, 2), headers, peek=not arena.pinned)
        kv = kv.view(2, len(pages), heads, GROUP, -1).permute(2, 0, 1, 3, 4).flatten(2, 3)
        kv = kv[:, :, skip : skip + out.shape[2], :width]
        out[:, :, : kv.shape[2]] = cast(kv, out.dtype)
        out, skip = out[:, :, kv.shape[2] :], 0


def rewind(window: Tensor, groups: Sequence[Group], raw_from: int, old: int, new: int) -> int:
    """Takes a window from `old` cells back to `new`. Recent cells that the ring has lost, all
    those before `raw_from` among them, are refilled from their pages. Returns `raw_from`."""
    start, lost = first_recent(new), max(raw_from, old - RING)
    if (count := min(lost, new) - start) > 0:
        kv = torch.empty_like(window[:, :, :count])
        read_sealed(groups, start, kv)
        write_raw(window, start, kv)
    return min(lost, start)
