"""One layer's store, selector and pool, working together on checked inputs."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from .._base.options import Options
from .._base.tensors import tensor_bytes
from ..kernels.buffers import Query, Selection
from ..kernels.layout import COVERAGE_UNIT, MAX_QUERIES, MINMAX, sealed_groups
from .backends import choose_backend
from .pool import Pool
from .prefill import prefill
from .selector import Selector
from .stats import Stats, hit_rate
from .store import Store


@dataclass(frozen=True)
class SelectedPages:
    """One resolve call, as a hook sees it. The tensors are in RAM, and the hook may keep them."""

    pages: Tensor  # int32 [batch, kv_heads, most]: ascending, then -1
    weights: Tensor  # float32, the same shape: the selector's weights, then 0
    counts: Tensor  # int32 [batch, kv_heads]


Hook = Callable[[SelectedPages], None]


class Engine:
    def __init__(
        self,
        options: Options,
        shape: tuple[int, int, int],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        batch, heads, head_dim = shape
        layout, backend = options.layout(head_dim), choose_backend(options.backend, device)
        self.options = options
        self.store = Store(layout, backend, (batch, heads), dtype, device)
        self.selector = Selector(self.store, options)
        self.pool = Pool((batch, heads), layout.page_bytes, options, device)
        self.captured = False  # by a CUDA graph, whose replays the host does not see

    @property
    def length(self) -> int:
        if self.captured and not torch.cuda.is_current_stream_capturing():
            self.store.cells()
        return self.store.length

    def reserve(self, positions: int) -> None:
        if positions > self.store.capacity:
            self.store.reserve(positions)
        if self.pool.slot_of.shape[2] < self.store.pages:
            self.selector.fit()
            self.pool.fit(self.store.pages)

    def step(
        self,
        query: Query,
        kv: tuple[Tensor, Tensor],
        mask: Tensor | None,
        indices: Tensor | None,
        hooks: Collection[Hook],
        reader: int,
        out: Tensor,
    ) -> None:
        """Appends and attends, or changes nothing. Readers after the first only attend."""
        tokens = kv[0].shape[2]
        start = self.length - (tokens if reader else 0)
        if tokens > MAX_QUERIES:
            prefill(self.store, start, query, kv, mask, indices, out)
            if not reader:
                self.append(*kv, mask)
            return
        self.reserve(start + tokens)
        self.captured |= out.is_cuda and torch.cuda.is_current_stream_capturing()
        store, pool, kernels = self.store, self.pool, self.store.kernels
        resolving = False
        try:
            if not reader:
                store.append(*kv, mask)
            selection = self._pick(query, indices, hooks, reader)
            resolving = True
            kernels.resolve(pool, selection)
            kernels.fetch(store, pool, selection)
            kernels.attend(store, pool, query, selection, out)
        except BaseException:
            if resolving:  # a slot may have been assigned and not filled
                pool.truncate([0] * len(out))
            if not reader:
                self.truncate(start)
            raise

    def _pick(
        self, query: Query, indices: Tensor | None, hooks: Collection[Hook], reader: int
    ) -> Selection:
        if not hooks:
            return self.selector.pick(query, indices, reader)
        coverage = self.selector.coverage.clone()
        try:
            selection = self.selector.pick(query, indices, reader)
            if selected := _for_hooks(selection):
                for hook in list(hooks):
                    hook(selected)
        except BaseException:
            self.selector.coverage.copy_(coverage)
            raise
        return selection

    def append(self, k: Tensor, v: Tensor, mask: Tensor | None) -> None:
        before = self.store.cells()
        self.store.extend(k, v, mask)
        self.selector.forget(before, self.store.cells())

    def truncate(self, length: int) -> None:
        before, after = self.store.truncate(length)
        self.selector.forget(after, before)
        sealed = [sealed_groups(cells) for cells in after]
        if sealed != [sealed_groups(cells) for cells in before]:
            self.pool.truncate([groups * self.store.layout.group_pages for groups in sealed])

    def reorder(self, rows: list[int]) -> None:
        unchanged = self.store.reorder(rows).repeat_interleave(self.store.layout.group_pages, 1)
        index = torch.tensor(rows, device=self.store.device)
        self.selector.reorder(index)
        self.pool.reorder(index, unchanged[:, : self.pool.slot_of.shape[2]])

    def stats(self) -> Stats:
        self.store.cells()
        lookups, misses, overflows = self.pool.counters.sum((0, 1)).tolist()
        covered, queries = self.selector.coverage.sum((0, 1)).tolist()
        host, device = self.store.memory()
        device += self.selector.device_bytes() + tensor_bytes(*vars(self.pool).values())
        # Upper bounds and a caller's indices say nothing about the mass that they leave out.
        estimated = queries and self.options.selector and self.store.layout.sketch != MINMAX
        return Stats(
            lookups=lookups,
            misses=misses,
            overflows=overflows,
            hit_rate=hit_rate(lookups, misses),
            bytes_read=misses * self.store.layout.page_bytes,
            host_bytes=host,
            device_bytes=device,
            coverage=covered / COVERAGE_UNIT / queries if estimated else None,
        )


def _for_hooks(selection: Selection) -> SelectedPages | None:
    counts = selection.called_counts.to("cpu", copy=True)
    if not (most := int(counts.max())):
        return None
    present = (
        torch.arange(most, device=selection.called.device) < selection.called_counts[..., None]
    )
    pages = selection.called[..., :most].where(present, -1)
    weights = selection.weights.gather(2, pages.clamp(min=0).long()).where(present, 0)
    return SelectedPages(pages.cpu(), weights.cpu(), counts)
