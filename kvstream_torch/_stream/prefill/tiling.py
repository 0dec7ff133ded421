"""Cutting one row's queries into tiles, and the tiles into batches of bounded size."""

from collections.abc import Iterator
from itertools import groupby, pairwise

import torch
from torch import Tensor

from ..._base.tensors import on_device
from ...kernels.layout import FIRST, first_recent, sealed_groups
from ...kernels.tiles import TILE, Span, Tiles
from ..store import Store
from .nonfinite import move_faults_to_keys

_MOST_TILES = 65  # in a batch, for which a page crosses the bus once: a GPU's default chunk
_MARKED_TILE = 32  # a caller's selection costs a byte for each cell and query of a tile
_MOST_MARKS = 2**25
_MOST_SUMS = 2**26  # floats in a batch's running softmaxes; every head of a latent has a wide one


class Tiling:
    """Iterates over batches. A batch's tiles all select or all do not.

    `answers` says that the last query's logits may start an answer. That query is then a tile of
    its own, so that its pages are chosen for it alone.
    """

    def __init__(
        self,
        store: Store,
        row: int,
        past: int,
        held: int,
        kv: tuple[Tensor, Tensor],
        out_shape: torch.Size,
        budget: int,
        answers: bool,
        marked: bool,
    ) -> None:
        self.store, self.row, self.past, self.held, self.kv = store, row, past, held, kv
        self.queries, self.query_heads = out_shape[:2]
        self.budget, self.answers, self.marked = budget, answers, marked
        self.end = past + kv[0].shape[1]
        self.first_cell = self.end - self.queries

    def __iter__(self) -> Iterator[Tiles]:
        raw, skipped = self._raw_cells(), first_recent(self.past) - FIRST
        at_once, layout = _MOST_TILES, self.store.layout
        if layout.latent:
            at_once = min(max(_MOST_SUMS // (TILE * self.query_heads * layout.width), 1), at_once)
        if self.marked:
            at_once = min(max(_MOST_MARKS // (_MARKED_TILE * len(raw) * self.end), 1), at_once)
        for _, alike in groupby(self._spans(), lambda s: 0 < self.budget < s.cells and s.pages > 0):
            spans = list(alike)
            for first in range(0, len(spans), at_once):
                some = spans[first : first + at_once]
                bounds = on_device(some, raw.device, torch.int32)
                yield Tiles(self.row, some, bounds, self.first_cell, raw, skipped, None)

    def _spans(self) -> Iterator[Span]:
        cuts = {*range(0, self.queries, _MARKED_TILE if self.marked else TILE), self.queries}
        if self.answers and 0 < self.budget < self.end:
            cuts.add(self.queries - 1)
        for start, end in pairwise(sorted(cuts)):
            # A caller may name any cell, even a later one.
            cells = self.end if self.marked else self.first_cell + end
            # A tile that does not select sees all of this call's cells unquantised.
            before = self.first_cell + start if 0 < self.budget < cells else self.past
            yield Span(start, end, sealed_groups(before) * self.store.layout.group_pages, cells)

    def _raw_cells(self) -> Tensor:
        (k, v), layout = self.kv, self.store.layout
        first, recent = min(self.past, FIRST), max(self.past - first_recent(self.past), 0)
        raw = k.new_empty(len(k), 2, first + recent + k.shape[1], layout.width)
        raw[..., layout.head_dim :] = 0
        parts = raw[..., : layout.head_dim].split([first, recent, k.shape[1]], 2)
        for start, part in zip((0, first_recent(self.past)), parts, strict=False):
            if part.shape[2]:
                self.store.read(self.row, self.held, start, part)
        parts[2][:, 0], parts[2][:, 1] = k, v
        move_faults_to_keys(*raw.unbind(1))
        return raw
