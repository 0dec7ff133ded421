"""The tensors that kernels work on, the same for every backend.

A layer has R rows, each the place of one sequence. A step serves B of them, its entries, with T
queries each. What lasts is indexed by row, and a step's inputs and scratch by entry. There are H KV
heads, and G query heads for each. All tensors are contiguous and on the device, unless a comment
says otherwise.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

from torch import Tensor

from .layout import Layout
from .rule import Rule


class _Views(dict[Any, Any]):
    def __deepcopy__(self, memo: object) -> "_Views":
        return _Views()


class Buffers:
    @cached_property
    def views(self) -> dict[Any, Any]:
        """What a backend has derived from the tensors. It empties when one is replaced."""
        return _Views()

    def __setattr__(self, name: str, value: object) -> None:
        if type(value) is not int and value is not vars(self).get(name):
            self.views.clear()
        vars(self)[name] = value


class SealedGroup(Protocol):
    @property
    def pages(self) -> Tensor:
        """uint8 [H, group_pages, page_bytes], in RAM."""

    @property
    def header(self) -> Tensor:
        """uint8 [H, header_bytes], in RAM or on the device."""

    @property
    def digest(self) -> Tensor:
        """uint8 [H, digest_bytes]."""


@dataclass(eq=False)
class StoreBuffers(Buffers):
    layout: Layout
    window: Tensor  # input dtype [R, H, 2, WINDOW, width]: raw keys and values
    table: Tensor  # int64 [R, groups, 2]: addresses of each group's pages and digest
    groups: Sequence[Sequence[SealedGroup]]  # what `table` points at


@dataclass(eq=False)
class Step(Buffers):
    """Which rows a step serves, and how long they are. Kernels learn a length nowhere else.

    An entry is its row's number, the row's cells before the step, and its cells after each of the
    T tokens. A token that adds no cell is absent, and an entry of zeros does nothing.
    """

    entries: Tensor  # int32 [B, 2 + T]


@dataclass(eq=False)
class PositionBuffers(Buffers):
    """Where the padding is, in rows of equal length whose masks the host does not read."""

    lengths: Tensor  # int32 [R]: positions so far; a copy for each program that advances it
    counts: Tensor  # int32 [R, > capacity]: cells before each position, so padding adds none
    limit: Tensor  # int32 [1]: the capacity, which a captured graph must not take as a constant
    faults: Tensor  # int32 [R, H]


@dataclass(eq=False)
class Query:
    q: Tensor  # [B, H * G, T, head_dim], any strides; the queries of the last T positions
    scale: float
    softcap: float  # 0 for none
    sinks: Tensor | None  # [H * G]: a logit for each head that takes mass and has no value


@dataclass(eq=False)
class Past(Buffers):
    """What select remembers from one call to the next."""

    history: Tensor  # int64 [R, H, pages]: bit n % 64, chosen by the query that saw n cells
    coverage: Tensor  # int64 [R, H, 2]: running sums of estimated share (in 2^-20) and of queries


@dataclass(eq=False)
class Estimate(Buffers):
    """What scan tells select."""

    scores: Tensor  # float32 [B, H, T, G, pages + 1]: log2 of each page's mass, the window's last
    stretch_scores: Tensor  # likewise [..., 1 + stretches], the window's first; scratch


@dataclass(eq=False)
class Ranking(Buffers):
    """Scratch in which many programs rank one query's pages."""

    weights: Tensor  # float32 [B, H, T, pages + 2]: then their sum, and the rank that a page needs
    ranks: Tensor  # int32 [B, H, T, pages]
    tallies: Tensor  # int32 [B, H, T, spans, GRADES]: how many of a span have each grade
    candidates: Tensor  # int32 [B, H, T, pages]: those that may be chosen, ascending


@dataclass(eq=False)
class Choice(Buffers):
    """What each query attends to, besides its window."""

    pages: Tensor  # int32 [B, H, T, most]: ascending
    boosts: Tensor  # float32 [B, H, T, most]: log2 of the times that each counts
    counts: Tensor  # int32 [B, H, T]
    visible: Tensor | None  # uint8 [B, H or 1, T, cells]: the caller's own selection


@dataclass(eq=False)
class Call(Buffers):
    """What a pool is asked for: the union of the queries' pages."""

    pages: Tensor  # int32 [B, H, most]: ascending
    counts: Tensor  # int32 [B, H]
    sealed_counts: Tensor  # int32 [B, H]: pages that exist
    weights: Tensor  # float32 [B, H, pages]: the most that a query which chose the page gave it
    nearness: Tensor  # float32 [B, H, pages]: min(1, rank without stickiness / cut), for forecast


@dataclass(eq=False)
class Misses(Buffers):
    """What resolve tells fetch."""

    pages: Tensor  # int32 [B, H, most]
    counts: Tensor  # int32 [B, H]


@dataclass(eq=False)
class Selection(Buffers):
    """What the kernels of one step hand on, in order. It is valid until the stream's next call."""

    rule: Rule
    step: Step
    past: Past
    estimate: Estimate
    ranking: Ranking
    choice: Choice
    call: Call
    misses: Misses
    partials: Tensor  # float32 [B, H, T, splits + 1, G, width + 2]: sums, then peak and mass


@dataclass(eq=False)
class PoolBuffers(Buffers):
    policy: int
    growth: float  # lrfu: the gain's factor per call
    data: Tensor  # uint8 [R, H, slots, page_bytes]
    slot_of: Tensor  # int32 [R, H, pages]; -1 when not resident
    page_in: Tensor  # int32 [R, H, slots]; -1 when empty
    used: Tensor  # int64 [R, H, slots]. clock: the reference bit; else the last use's lookup
    cursor: Tensor  # int64 [R, H]. clock: the hand; else the number of the next lookup
    scores: Tensor  # float32 [R, H, pages]; clock has [R, H, 0]
    gain: Tensor  # float32 [R, H]: what an lrfu hit adds
    counters: Tensor  # int64 [R, H, 3]: lookups, misses, overflows
    ranks: Tensor  # int64 [R, H, 3, slots]: scratch
