"""The device's cache of pages: one pool for each sequence and KV head."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._base.options import Options
from .._base.ram import check_free_ram
from .._base.tensors import on_device, resized_totals, widened
from ..kernels.buffers import PoolBuffers
from ..kernels.layout import sealed_groups
from ..kernels.policy import CLOCK, MISSES, POLICIES, gain_growth
from .commit import Change, assignment, commit, require
from .store import Store


class Pool(PoolBuffers):
    def __init__(
        self, shape: Sequence[int], page_bytes: int, options: Options, device: torch.device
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
        slots, data = min(pages, self.max_slots), self.data
        if slots > data.shape[2]:
            self._check_ram(max(len(self._rows_in_use()), 1), slots)
            data = self._wider_data(slots)
        self.fit_scores(pages)
        wider = assignment(
            self,
            data=data,
            page_in=widened(self.page_in, 2, slots, -1),
            used=widened(self.used, 2, slots),
            ranks=widened(self.ranks, 3, slots),
            slot_of=widened(self.slot_of, 2, pages, -1),
        )
        commit([wider])

    def fit_scores(self, pages: int) -> None:
        self.scores = widened(self.scores, 2, 0 if self.policy == CLOCK else pages)

    def _rows_in_use(self) -> dict[int, int]:
        """How many leading slots of each row may hold a page. A GPU is not asked."""
        if not self.data.is_cpu or not self.page_in.numel():
            return dict.fromkeys(
                range(len(self.data) if self.page_in.numel() else 0), self.data.shape[2]
            )
        ends = ((self.page_in >= 0).any(1) * torch.arange(1, self.data.shape[2] + 1)).amax(1)
        return {row: end for row, end in enumerate(ends.tolist()) if end}

    def _wider_data(self, slots: int) -> Tensor:
        """Empty slots are not written, so in RAM an idle or a short row takes next to none."""
        data = self.data.new_empty(*self.data.shape[:2], slots, self.data.shape[3])
        for row, end in self._rows_in_use().items():
            data[row, :, :end] = self.data[row, :, :end]
        return data

    def _check_ram(self, batch: int, slots: int) -> None:
        """A GPU refuses what it does not have. RAM is granted, and the process killed later."""
        if self.data.is_cpu:
            check_free_ram(batch * self.data.shape[1] * slots * self.data.shape[3])

    def empty(self) -> None:
        self.slot_of.fill_(-1)
        self.page_in.fill_(-1)

    def truncate(self, row: int, pages: int, end: int) -> None:
        """Forgets a row's pages from that number on. None is past `end`."""
        self.slot_of[row, :, pages:end].fill_(-1)
        self.page_in[row].masked_fill_(self.page_in[row] >= pages, -1)
        self.scores[row, :, pages:end].zero_()

    def vacate(self, row: int, pages: int) -> None:
        """Makes the pools of a row that had so many pages as new, but for their counters."""
        self.slot_of[row, :, :pages].fill_(-1)
        self.scores[row, :, :pages].zero_()
        self.page_in[row].fill_(-1)
        self.used[row].zero_()
        self.cursor[row].zero_()
        self.gain[row].fill_(1)

    def reordering(self, rows: Tensor, unchanged: list[int]) -> Change:
        """Scores follow their sequence. Slots stay put, unless the batch changes size, and keep
        each row's first `unchanged` pages."""
        new = {"scores": self.scores[rows], "gain": self.gain[rows]}
        if len(rows) != len(self.data):
            self._check_ram(len(rows), self.data.shape[2])
            for name in ("data", "slot_of", "page_in", "used", "cursor", "ranks"):
                new[name] = getattr(self, name)[rows]
            new["counters"] = resized_totals(self.counters, len(rows))
        page_in, slot_of = new.get("page_in", self.page_in), new.get("slot_of", self.slot_of)
        limit = on_device(unchanged, rows.device, torch.int64)[:, None, None]
        numbers = torch.arange(slot_of.shape[2], device=rows.device)
        new["page_in"] = page_in.masked_fill(page_in >= limit, -1)
        new["slot_of"] = slot_of.masked_fill(numbers >= limit, -1)
        return assignment(self, **new)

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

    def check_contents(self, store: Store, lengths: Sequence[int]) -> None:
        require(
            self.cursor.shape == store.window.shape[:2], "there is a pool for each row and head"
        )
        for row, cells in enumerate(lengths):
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
