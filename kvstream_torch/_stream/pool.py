"""The device's cache of pages: one pool for each sequence and KV head."""

import torch
from torch import Tensor

from .._base.options import Options
from .._base.ram import check_ram
from .._base.tensors import reordered, resized_totals, widened
from ..kernels.buffers import PoolBuffers
from ..kernels.layout import sealed_groups
from ..kernels.policy import CLOCK, MISSES, POLICIES, gain_growth
from .journal import Journal, require
from .store import Store


class Pool(PoolBuffers):
    def __init__(
        self, shape: tuple[int, int], page_bytes: int, options: Options, device: torch.device
    ) -> None:
        def per_pool(*size: int, dtype: torch.dtype = torch.int64) -> Tensor:
            return torch.zeros(*shape, *size, dtype=dtype, device=device)

        super().__init__(
            policy=POLICIES[options.evict],
            growth=gain_growth(0.5 ** (1 / options.half_life)),
            data=per_pool(0, page_bytes, dtype=torch.uint8),
            slot_of=per_pool(0, dtype=torch.int32),
            page_in=per_pool(0, dtype=torch.int32),
            used=per_pool(0),
            cursor=per_pool(),
            scores=per_pool(0, dtype=torch.float32),
            gain=per_pool(dtype=torch.float32) + 1,
            counters=per_pool(3),
            ranks=per_pool(3, 0),
        )
        self.max_slots = options.slots

    def fit(self, pages: int) -> None:
        """Grows to serve this many pages, so that nothing is evicted below `resident`."""
        slots = min(pages, self.max_slots)
        if slots > self.data.shape[2]:
            self._check_ram(len(self.data), slots)
        self.data = widened(self.data, 2, slots)
        self.page_in = widened(self.page_in, 2, slots, -1)
        self.used, self.ranks = widened(self.used, 2, slots), widened(self.ranks, 3, slots)
        self.slot_of = widened(self.slot_of, 2, pages, -1)
        self.scores = widened(self.scores, 2, 0 if self.policy == CLOCK else pages)

    def _check_ram(self, batch: int, slots: int) -> None:
        """A GPU refuses what it does not have. RAM is granted, and the process killed later."""
        if self.data.is_cpu:
            check_ram(batch * self.data.shape[1] * slots * self.data.shape[3])

    def keep(self, journal: Journal) -> None:
        """Notes all that `truncate` and `reorder` change."""
        journal.keep_attributes(self)
        journal.keep_contents(self.slot_of, self.page_in, self.scores, self.gain)

    def clear(self) -> None:
        self.slot_of.fill_(-1)
        self.page_in.fill_(-1)

    def _empty_from(self, pages: list[int]) -> None:
        """Empties the slots of each row's pages from that number on."""
        limit = self.cursor.new_tensor(pages)[:, None, None]
        numbers = torch.arange(self.slot_of.shape[2], device=limit.device)
        self.page_in.masked_fill_(self.page_in >= limit, -1)
        self.slot_of.masked_fill_(numbers >= limit, -1)

    def truncate(self, pages: list[int]) -> None:
        """Forgets each row's pages from that number on."""
        self._empty_from(pages)
        for row, count in enumerate(pages):
            self.scores[row, :, count:] = 0

    def reorder(self, rows: Tensor, unchanged: list[int]) -> None:
        """Scores follow their sequence. Slots stay put, unless the batch changes size, and keep
        each row's first `unchanged` pages."""
        if len(rows) != len(self.data):
            self._check_ram(len(rows), self.data.shape[2])
            for name in ("data", "slot_of", "page_in", "used", "cursor", "ranks"):
                setattr(self, name, getattr(self, name)[rows])
            self.counters = resized_totals(self.counters, len(rows))
        self.scores, self.gain = reordered(self.scores, rows), reordered(self.gain, rows)
        self._empty_from(unchanged)

    def has_evicted(self) -> bool:
        """Whether some pool has read more pages than it has slots. This waits for the device."""
        return int(self.counters[..., MISSES].max()) > self.max_slots

    def check(self) -> None:
        for forward, backward in ((self.slot_of, self.page_in), (self.page_in, self.slot_of)):
            there_and_back = backward.gather(2, forward.clamp(min=0).long())
            start = torch.arange(forward.shape[2], device=forward.device)
            inverse = ((forward < 0) | (there_and_back == start)).all()
            require(inverse, "slot_of and page_in are inverse to each other")
        require(
            (self.scores.isfinite() & (self.scores >= 0)).all(), "scores are finite, not negative"
        )

    def check_contents(self, store: Store) -> None:
        require(self.cursor.shape == store.lengths.shape, "there is a pool for each row and head")
        for row, cells in enumerate(store.sequences.cells_at(store.sequences.length)):
            heads, slots = (self.page_in[row] >= 0).nonzero().unbind(1)
            if not len(slots):
                continue
            pages, sealed = (
                self.page_in[row, heads, slots],
                store.groups[row][: sealed_groups(cells)],
            )
            require(pages.max() < len(sealed) * store.layout.group_pages, "pooled pages are sealed")
            held = self.data[row, heads, slots].cpu()  # waits for the kernels that seal
            stored = torch.cat([group.pages for group in sealed], 1)[heads.cpu(), pages.cpu()]
            require(held.equal(stored), "a slot holds its page's bytes")
