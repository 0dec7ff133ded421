"""What the prefill kernels work on: one row's queries, in tiles that each share a selection.

A tile attends to the FIRST cells, to the stored pages that were chosen for it, and to the raw
cells from the end of its stored pages on. The pool has no part in it.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

TILE = 128  # the most positions in a tile
PANEL = 64  # queries that the CPU multiplies at once
BAND = 16  # a tile's samples come in multiples of this
NO_PAGE = 2**30  # pads a list of pages, and keeps it ascending

# A tile's queries are sampled at every so many positions, for each query head. Between two samples,
# a head that copies moves on to the next page. So a page weighs at least a share of its neighbours.
SAMPLE_EVERY, NEIGHBOUR_SHARE = 8, 1 / 8
# The most times that a sampled page counts. It is less than in decoding, because a page that no
# sampled query looked at may matter to another query of the tile.
MAX_TILE_FACTOR = 32.0


class Span(NamedTuple):
    start: int  # the tile's queries, as positions in `query.q`
    end: int
    pages: int  # the stored pages that it may choose from
    cells: int  # where its raw cells end


@dataclass(eq=False)
class Tiles:
    row: int
    spans: list[Span]
    bounds: Tensor  # int32 [tiles, 4]: the spans, on the device
    first_cell: int  # that of the first query in `query.q`; the others follow it
    raw: Tensor  # input dtype [H, 2, n, width]: the FIRST cells, then all after the `skipped` ones
    skipped: int
    visible: Tensor | None  # uint8 [H or 1, tiles, > cells, queries]: the caller's own selection

    @property
    def pages(self) -> int:
        return max(span.pages for span in self.spans)

    def __getitem__(self, some: slice) -> Self:
        return replace(self, spans=self.spans[some], bounds=self.bounds[some])


class Samples(NamedTuple):
    """The queries that scan the sketch for their tiles. Logits and `softcap` are in base 2."""

    q: Tensor  # float32 [H, tiles, n, width], scaled
    raw_scores: Tensor  # float32 [H, tiles, n]: log2 of the mass of each one's raw cells
    softcap: float


class Quota(NamedTuple):
    """How many pages a tile takes: those whose rank reaches the threshold, within two bounds.
    A page ranks by weight / draw, and a light one counts for those left out."""

    least: int
    most: int
    threshold: float  # a share of attention, which falls past THRESHOLD_PAGES
    reach: int  # a page's neighbours on each side
    first_head: int = 0  # as in Rule


class TilePages(NamedTuple):
    """The stored pages that each tile attends to. Heads or tiles may all share one list."""

    pages: Tensor  # int32 [H or 1, tiles or 1, n]: ascending
    boosts: Tensor  # float32, likewise: log2 of the times that each counts
    counts: Tensor  # int32 [H, tiles]: how much of its list a tile takes
    rough: bool = False  # a sample or a format errs far more than 16-bit products would

    @classmethod
    def blank(cls, weights: Tensor, quota: Quota) -> Self:
        """For `choose_tiles` to fill."""
        heads, tiles, pages = weights.shape
        listed = weights.new_full(
            (heads, tiles, min(quota.most, pages)), NO_PAGE, dtype=torch.int32
        )
        boosts = torch.zeros_like(listed, dtype=torch.float32)
        return cls(listed, boosts, listed.new_empty(heads, tiles), rough=True)
