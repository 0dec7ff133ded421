"""What the prefill kernels work on: one row's queries, in tiles that each share a selection.

A tile attends to the FIRST cells, to the stored pages that were chosen for it, and to the raw
cells from the end of its stored pages on. The pool has no part in it.
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

TILE = 128  # the most positions in a tile
PANEL = 64  # a tile's samples come in multiples of this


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
    boosts: Tensor | None = None  # float32 [H, tiles, pages]: log2 of the times that a page counts

    @property
    def pages(self) -> int:
        return max(span.pages for span in self.spans)
