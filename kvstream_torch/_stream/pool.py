"""The device's cache of pages: one pool for each sequence and KV head."""

import torch
from torch import Tensor

from .._base.options import Options
from .._base.tensors import reordered, resized_totals, widened
from ..kernels.buffers import PoolBuffers
from ..kernels.policy import CLOCK, POLICIES, gain_growth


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
        # All or nothing: the device may run out of memory part of the way.
        self.data, self.page_in, self.used, self.ranks, self.slot_of, self.scores = (
            widened(self.data, 2, slots),
            widened(self.page_in, 2, slots, -1),
            widened(self.used, 2, slots),
            widened(self.ranks, 3, slots),
            widened(self.slot_of, 2, pages, -1),
            widened(self.scores, 2, 0 if self.policy == CLOCK else pages),
        )

    def keep_only(self, valid: Tensor) -> None:
        """Empties the slot of every page that is False in valid [B, pages]."""
        valid = valid[:, None].expand_as(self.slot_of)
        stale = ~valid.gather(2, self.page_in.clamp(min=0).long())
        self.page_in.masked_fill_(stale, -1)
        self.slot_of.masked_fill_(~valid, -1)

    def truncate(self, pages: list[int]) -> None:
        """Forgets each row's pages from that number on."""
        limit = self.cursor.new_tensor(pages)[:, None]
        self.keep_only(torch.arange(self.slot_of.shape[2], device=limit.device) < limit)
        for row, count in enumerate(pages):
            self.scores[row, :, count:] = 0

    def reorder(self, rows: Tensor, unchanged: Tensor) -> None:
        """Scores follow their sequence. Slots stay put, unless the batch changes size."""
        if len(rows) != len(self.data):
            for name in ("data", "slot_of", "page_in", "used", "cursor", "ranks"):
                setattr(self, name, getattr(self, name)[rows])
            self.counters = resized_totals(self.counters, len(rows))
        self.scores, self.gain = reordered(self.scores, rows), reordered(self.gain, rows)
        self.keep_only(unchanged)

    def check(self) -> None:
        """Raises unless the two maps are inverse to each other and the scores are sound."""
        for forward, backward in ((self.slot_of, self.page_in), (self.page_in, self.slot_of)):
            there_and_back = backward.gather(2, forward.clamp(min=0).long())
            start = torch.arange(forward.shape[2], device=forward.device)
            if ((forward >= 0) & (there_and_back != start)).any():
                raise AssertionError("slot_of and page_in disagree")
        if not (self.scores.isfinite() & (self.scores >= 0)).all():
            raise AssertionError("a score is negative or not finite")
