"""Which pages each query attends to. Nothing here looks at the pool."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._base.options import Options
from .._base.tensors import reordered, resized_totals, tensor_bytes, widened
from ..kernels.buffers import Call, Choice, Estimate, Misses, Past, Query, Ranking, Selection, Step
from ..kernels.layout import HISTORY, sealed_groups
from ..kernels.rule import GRADES, SPAN, listed_groups, room_for_pages
from .store import Store

_SPLIT_CELLS = 128
_MAX_SPLITS = 32
_MAX_LATENT_SPLITS = 8  # each holds sums for every head, and blocks of heads fill a GPU too
_SCRATCH = ("estimate", "ranking", "choice", "call", "misses")  # the parts of a Selection


class Selector:
    def __init__(self, store: Store, options: Options) -> None:
        self.store, self.options = store, options
        shape = store.window.shape[:2]
        self.coverage = torch.zeros(*shape, 2, dtype=torch.int64, device=store.device)
        # [R, H, pages] for each reader: each layer that shares this store sticks to its own pages.
        self.histories = [self.coverage.new_zeros(*shape, 0)]
        # Scratch for steps of one token, kept so that they allocate nothing. The one for every
        # row owns the memory, and those for fewer entries are its beginning.
        self._singles: dict[int, Selection] = {}
        self._single_shape = (0, 0)

    def fit(self) -> None:
        """Grows with the store's table."""
        if self.histories[0].shape[2] < self.store.pages:
            self.histories = [widened(bits, 2, self.store.pages) for bits in self.histories]
            self._singles = {}

    def histories_to(self, reader: int) -> list[Tensor]:
        while reader >= len(self.histories):
            self.histories = [*self.histories, torch.zeros_like(self.histories[0])]
        return self.histories

    def pick(
        self,
        step: Step,
        query: Query,
        reader: int,
        mark: Callable[[Tensor], None] | None = None,
        marked: int = 1,
    ) -> Selection:
        store, history = self.store, self.histories_to(reader)[reader]
        selection = self.buffers(step, query.q.shape[1] // store.heads, marked)
        if selection.past.history is not history or selection.past.coverage is not self.coverage:
            selection.past = Past(history, self.coverage)
        if mark and selection.choice.visible is not None:
            mark(selection.choice.visible)
        elif selection.rule.budget:
            store.kernels.scan(store, query, selection)
        store.kernels.select(store, selection)
        return selection

    def buffers(self, step: Step, members: int, marked: int = 1) -> Selection:
        """For `members` query heads to a KV head, and a caller's indices with `marked` heads."""
        (entries, columns), rows = step.entries.shape, len(self.coverage)
        if columns > 3:
            return self._allocate(step, entries, members, marked)
        if self._single_shape != (members, marked) or not self._singles:
            self._singles, self._single_shape = {}, (members, marked)
            self._singles = {rows: self._allocate(step, rows, members, marked)}
        if (selection := self._singles.get(entries)) is None:
            selection = self._singles[entries] = _leading(self._singles[rows], entries)
        if selection.step is not step:
            selection.step = step
        return selection

    def _allocate(self, step: Step, entries: int, members: int, marked: int) -> Selection:
        tokens = step.entries.shape[1] - 2
        store, budget, pages = self.store, self.options.limit, self.store.pages
        most = min(pages, room_for_pages(budget, store.layout.page)) if budget else pages
        called = min(pages, most * tokens)
        # The splits set the order of sums, so they may depend on the budget and nothing else.
        splits = _MAX_LATENT_SPLITS if store.layout.latent else _MAX_SPLITS
        splits = min(budget // _SPLIT_CELLS, splits) if budget else splits

        def per_pool(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.empty(entries, store.heads, *shape, dtype=dtype, device=store.device)

        visible = None
        if self.options.selector is None:
            shape = (entries, marked, tokens, store.room)
            visible = torch.empty(shape, dtype=torch.uint8, device=store.device)
        rule = self.options.rule(store.layout)._replace(first_head=store.first_head)
        groups = pages // store.layout.group_pages
        listed = listed_groups(rule.shortlist, groups)
        scores, group_scores = (
            per_pool(tokens, members, count + 1 if budget else 1, dtype=torch.float32)
            for count in (pages, groups)
        )
        weights, nearness = (per_pool(pages, dtype=torch.float32) for _ in range(2))
        boosts = per_pool(tokens, most, dtype=torch.float32)
        sums = store.layout.width + 2
        return Selection(
            rule,
            step,
            Past(self.histories[0], self.coverage),
            Estimate(scores, group_scores, per_pool(tokens, listed if listed < groups else 0)),
            Ranking(
                per_pool(tokens, pages + 2, dtype=torch.float32),
                per_pool(tokens, pages),
                per_pool(tokens, pages // SPAN + 1, GRADES),
                per_pool(tokens, pages),
            ),
            Choice(per_pool(tokens, most), boosts, per_pool(tokens), visible),
            Call(per_pool(called), per_pool(), per_pool(), weights, nearness),
            Misses(per_pool(called), per_pool()),
            partials=per_pool(tokens, splits + 1, members, sums, dtype=torch.float32),
        )

    def forget(self, row: int, fewer: int, more: int) -> None:
        """Clears what was chosen for a row's cells between two counts."""
        pages = sealed_groups(more) * self.store.layout.group_pages
        for history in self.histories:
            history[row, :, :pages] &= ~bits_between(fewer, more)

    def reorder(self, rows: Tensor) -> None:
        self.histories = [reordered(history, rows) for history in self.histories]
        if len(rows) != len(self.coverage):
            self.coverage, self._singles = resized_totals(self.coverage, len(rows)), {}

    def device_bytes(self) -> int:
        held = [self.coverage, *self.histories]
        if single := self._singles.get(len(self.coverage)):
            for part in (single, *(getattr(single, name) for name in _SCRATCH)):
                held += vars(part).values()
        return tensor_bytes(*held)


def bits_between(fewer: int, more: int) -> int:
    """The history's bits of the queries that saw more cells than `fewer`, up to `more`."""
    bits = sum(1 << cell % HISTORY for cell in range(fewer + 1, min(more, fewer + HISTORY) + 1))
    return bits - (bits >> 63 << 64)  # as a signed int64


def _leading(selection: Selection, entries: int) -> Selection:
    def cut(part: Any) -> Any:
        tensors = {name: t for name, t in vars(part).items() if isinstance(t, Tensor)}
        return replace(part, **{name: tensor[:entries] for name, tensor in tensors.items()})

    return replace(cut(selection), **{name: cut(getattr(selection, name)) for name in _SCRATCH})
