"""Which pages each query attends to. Nothing here looks at the pool."""

import torch
from torch import Tensor

from .._base.options import Options
from .._base.tensors import reordered, resized_totals, tensor_bytes, widened
from ..kernels.buffers import Call, Choice, Estimate, Misses, Past, Query, Ranking, Selection
from ..kernels.layout import HISTORY
from ..kernels.rule import GRADES, SPAN, listed_groups, room_for_pages
from .store import Store

_SPLIT_CELLS = 128
_MAX_SPLITS = 32


class Selector:
    def __init__(self, store: Store, options: Options) -> None:
        self.store, self.options = store, options
        shape = store.lengths.shape
        self.coverage = torch.zeros(*shape, 2, dtype=torch.int64, device=store.device)
        # [B, H, pages] for each reader: each layer that shares this store sticks to its own pages.
        self.histories = [self.coverage.new_zeros(*shape, 0)]
        self._single: Selection | None = None  # kept, so that a decode step allocates nothing
        self._single_shape = (0, 0)

    def fit(self) -> None:
        """Grows with the store's table."""
        if self.histories[0].shape[2] < self.store.pages:
            self.histories = [widened(bits, 2, self.store.pages) for bits in self.histories]
            self._single = None

    def pick(self, query: Query, indices: Tensor | None, reader: int) -> Selection:
        store, kernels = self.store, self.store.kernels
        while reader >= len(self.histories):
            self.histories = [*self.histories, torch.zeros_like(self.histories[0])]
        if indices is not None and indices.dim() == 3:
            indices = indices[:, None]
        members, tokens = query.q.shape[1] // store.lengths.shape[1], query.q.shape[2]
        selection = self.buffers(members, tokens, 1 if indices is None else indices.shape[1])
        past = selection.past
        if past.history is not self.histories[reader] or past.coverage is not self.coverage:
            selection.past = Past(self.histories[reader], self.coverage)
        if indices is not None and selection.choice.visible is not None:
            kernels.mark(store, indices, selection.choice.visible)
        elif selection.rule.budget:
            kernels.scan(store, query, selection)
        kernels.select(store, selection)
        return selection

    def buffers(self, members: int, tokens: int, marked_heads: int = 1) -> Selection:
        """For `members` query heads to a KV head, and indices with `marked_heads` heads."""
        if tokens > 1:
            return self._allocate(members, tokens, marked_heads)
        if self._single is None or self._single_shape != (members, marked_heads):
            self._single = None
            self._single_shape = members, marked_heads
            self._single = self._allocate(members, 1, marked_heads)
        return self._single

    def _allocate(self, members: int, tokens: int, marked_heads: int) -> Selection:
        store, budget, pages = self.store, self.options.limit, self.store.pages
        most = min(pages, room_for_pages(budget, store.layout.page)) if budget else pages
        called = min(pages, most * tokens)
        # The splits set the order of sums, so they may depend on the budget and nothing else.
        splits = min(budget // _SPLIT_CELLS, _MAX_SPLITS) if budget else _MAX_SPLITS

        def per_pool(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.empty(*store.lengths.shape, *shape, dtype=dtype, device=store.device)

        visible = None
        if self.options.selector is None:
            shape = (len(store.counts), marked_heads, tokens, store.counts.shape[1] - 1)
            visible = torch.empty(shape, dtype=torch.uint8, device=store.device)
        rule, groups = self.options.rule(store.layout), pages // store.layout.group_pages
        listed = listed_groups(rule.shortlist, groups)
        scores, group_scores = (
            per_pool(tokens, members, count + 1 if budget else 1, dtype=torch.float32)
            for count in (pages, groups)
        )
        weights, nearness = (per_pool(pages, dtype=torch.float32) for _ in range(2))
        sums = store.layout.width + 2
        return Selection(
            rule,
            Past(self.histories[0], self.coverage),
            Estimate(scores, group_scores, per_pool(tokens, listed if listed < groups else 0)),
            Ranking(
                per_pool(tokens, pages + 1, dtype=torch.float32),
                per_pool(tokens, pages),
                per_pool(tokens, pages // SPAN + 1, GRADES),
                per_pool(tokens, pages),
            ),
            Choice(per_pool(tokens, most), per_pool(tokens), visible),
            Call(per_pool(called), per_pool(), per_pool(), weights, nearness),
            Misses(per_pool(called), per_pool()),
            partials=per_pool(tokens, splits + 1, members, sums, dtype=torch.float32),
        )

    def forget(self, fewer: list[int], more: list[int]) -> None:
        """Clears what was chosen for the cells between two counts of each row."""
        for row, (start, end) in enumerate(zip(fewer, more, strict=True)):
            cells = range(start + 1, min(end, start + HISTORY) + 1)
            bits = sum(1 << cell % HISTORY for cell in cells)
            for history in self.histories:
                history[row] &= ~(bits - (bits >> 63 << 64))  # as a signed int64

    def reorder(self, rows: Tensor) -> None:
        self.histories = [reordered(history, rows) for history in self.histories]
        if len(rows) != len(self.coverage):
            self.coverage, self._single = resized_totals(self.coverage, len(rows)), None

    def device_bytes(self) -> int:
        held = [self.coverage, *self.histories]
        if single := self._single:
            for part in (
                single,
                single.estimate,
                single.ranking,
                single.choice,
                single.call,
                single.misses,
            ):
                held += vars(part).values()
        return tensor_bytes(*held)
