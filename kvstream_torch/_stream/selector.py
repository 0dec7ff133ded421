"""Which pages each query attends to. Nothing here looks at the pool."""

import torch
from torch import Tensor

from .._base.options import Options
from .._base.tensors import reordered, resized_totals, tensor_bytes, widened
from ..kernels.buffers import Query, Selection
from ..kernels.layout import FIRST, GROUP, HISTORY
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

    def fit(self) -> None:
        """Grows with the store's table."""
        if self.histories[0].shape[2] < self.store.pages:
            self.histories = [widened(bits, 2, self.store.pages) for bits in self.histories]
            self._single = None

    def pick(self, query: Query, indices: Tensor | None, reader: int) -> Selection:
        store, kernels = self.store, self.store.kernels
        while reader >= len(self.histories):
            self.histories.append(torch.zeros_like(self.histories[0]))
        selection = self._buffers(query.q.shape[1] // store.lengths.shape[1], query.q.shape[2])
        selection.history = self.histories[reader]
        if indices is not None and selection.visible is not None:
            kernels.mark(store, indices, selection.visible)
        elif selection.budget:
            kernels.scan(store, query, selection)
        kernels.select(store, selection)
        return selection

    def _buffers(self, group_heads: int, tokens: int) -> Selection:
        if tokens > 1:
            return self._allocate(group_heads, tokens)
        if self._single is None or self._single.scores.shape[3] != group_heads:
            self._single = self._allocate(group_heads, 1)
        return self._single

    def _allocate(self, group_heads: int, tokens: int) -> Selection:
        store, budget, pages = self.store, self.options.limit, self.store.pages
        most = min(pages, (budget - FIRST - GROUP) // store.layout.page) if budget else pages
        called = min(pages, most * tokens)
        # The splits set the order of sums, so they may depend on the budget and nothing else.
        splits = min(budget // _SPLIT_CELLS, _MAX_SPLITS) if budget else _MAX_SPLITS

        def per_pool(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.empty(*store.lengths.shape, *shape, dtype=dtype, device=store.device)

        visible = None
        if self.options.selector is None:
            shape = (len(store.counts), tokens, store.counts.shape[1] - 1)
            visible = torch.empty(shape, dtype=torch.uint8, device=store.device)
        return Selection(
            budget=budget,
            stickiness=self.options.stickiness,
            history=self.histories[0],
            coverage=self.coverage,
            visible=visible,
            scores=per_pool(tokens, group_heads, pages + 1 if budget else 1, dtype=torch.float32),
            ranks=per_pool(pages),
            weights=per_pool(pages, dtype=torch.float32),
            nearness=per_pool(pages, dtype=torch.float32),
            chosen=per_pool(tokens, most),
            chosen_counts=per_pool(tokens),
            called=per_pool(called),
            called_counts=per_pool(),
            sealed_counts=per_pool(),
            missed=per_pool(called),
            missed_counts=per_pool(),
            partials=per_pool(
                tokens, splits + 1, group_heads, store.layout.width + 2, dtype=torch.float32
            ),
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
        return tensor_bytes(self.coverage, *self.histories, *vars(self._single or self).values())
