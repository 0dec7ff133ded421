"""How `attend` shares a step among its programs."""

import torch

from ..buffers import Selection, StoreBuffers
from .common import power_of_two, value_width

_LATENT_HEADS = 16  # whose sums fit in a program's registers


def head_block(store: StoreBuffers, members: int) -> int:
    """The query heads that a program takes."""
    return _LATENT_HEADS if store.layout.latent else power_of_two(members)


def warps_and_cells(store: StoreBuffers, members: int) -> tuple[int, int]:
    """Its warps, and the cells that it takes at a time, which fit in their registers. With four
    warps two programs share a multiprocessor, and one works while the other waits for pages."""
    width, exact = value_width(store.layout), store.window.dtype == torch.float32
    warps = 8 if exact or width * max(head_block(store, members), 8) > 1024 else 4
    return warps, max(min((2048 if exact else 1024 * warps) // width, 64), 16)


def has_sole_readers(store: StoreBuffers, selection: Selection) -> bool:
    """Whether no two programs read one page."""
    _, _, tokens, _, members, _ = selection.partials.shape
    whole_pages = warps_and_cells(store, members)[1] >= store.layout.page
    return tokens == 1 and whole_pages and members <= head_block(store, members)
