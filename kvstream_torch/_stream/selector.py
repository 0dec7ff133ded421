"""Which pages each query attends to. Nothing here looks at the pool."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._base.options import Options
from .._base.tensors import resized_totals, tensor_bytes, widened
from ..kernels.buffers import Past, Query, Selection, Step
from ..kernels.layout import HISTORY, sealed_groups
from .commit import Change, commit
from .scratch import Scratch, allocate, leading, scratch_bytes
from .store import Store


class Selector:
    _singles: dict[tuple[int, int, int], Selection]  # by entries, members and marked
    _held: tuple[Selection, ...]  # what those are views of
    _allocated: tuple[Selection, ...]  # the same, where this layer was the first

    def __init__(self, store: Store, options: Options, scratch: Scratch | None = None) -> None:
        self.store, self.options = store, options
        self.scratch = Scratch() if scratch is None else scratch
        shape = store.window.shape[:2]
        self.coverage = torch.zeros(*shape, 2, dtype=torch.int64, device=store.device)
        # [R, H, pages] for each reader: each layer that shares this store sticks to its own pages.
        self.histories = [self.coverage.new_zeros(*shape, 0)]
        self._drop_scratch()

    def fit(self) -> None:
        """Grows with the store's table."""
        if self.histories[0].shape[2] < self.store.pages:
            commit([self._drop_scratch])
            self.histories = [widened(bits, 2, self.store.pages) for bits in self.histories]

    def use_scratch(self, scratch: Scratch) -> None:
        self.scratch = scratch
        self._drop_scratch()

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
        entries, columns = step.entries.shape
        if columns > 3:
            return allocate(self.store, self.options, step, self._past(), entries, members, marked)
        if (selection := self._singles.get((entries, members, marked))) is None:
            selection = leading(self._for_every_row(step, members, marked), entries)
            self._singles[entries, members, marked] = selection
        if selection.step is not step:
            selection.step = step
        return selection

    def _for_every_row(self, step: Step, members: int, marked: int) -> Selection:
        store, sizes = self.store, (len(self.coverage), members, marked)
        key = self.options, store.layout, store.device, store.first_head, store.heads, store.pages
        if (whole := self.scratch.get(key + sizes)) is None:
            whole = allocate(store, self.options, step, self._past(), *sizes)
            self.scratch[key + sizes] = whole
            self._allocated = (*self._allocated, whole)
        self._held = (*self._held, whole)
        return whole

    def _past(self) -> Past:
        return Past(self.histories[0], self.coverage)

    def _drop_scratch(self) -> None:
        self._singles, self._held, self._allocated = {}, (), ()

    def forget(self, row: int, fewer: int, more: int) -> None:
        """Clears what was chosen for a row's cells between two counts."""
        pages = sealed_groups(more) * self.store.layout.group_pages
        for history in self.histories:
            history[row, :, :pages] &= ~bits_between(fewer, more)

    def reordering(self, rows: Tensor) -> Change:
        histories, coverage = [history[rows] for history in self.histories], self.coverage
        if len(rows) != len(coverage):
            coverage = resized_totals(coverage, len(rows))

        def resize() -> None:
            self.histories, self.coverage = histories, coverage
            self._drop_scratch()

        def overwrite() -> None:  # a CUDA graph may hold the addresses
            for history, new in zip(self.histories, histories, strict=True):
                history.copy_(new)

        return overwrite if coverage is self.coverage else resize

    def device_bytes(self) -> int:
        """Shared scratch counts for the layer that allocated it."""
        scratch = sum(map(scratch_bytes, self._allocated))
        return tensor_bytes(self.coverage, *self.histories) + scratch


def bits_between(fewer: int, more: int) -> int:
    """The history's bits of the queries that saw more cells than `fewer`, up to `more`."""
    bits = sum(1 << cell % HISTORY for cell in range(fewer + 1, min(more, fewer + HISTORY) + 1))
    return bits - (bits >> 63 << 64)  # as a signed int64
