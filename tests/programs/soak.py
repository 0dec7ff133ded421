"""Mixes every operation on a cache, against a model that is just the keys and values in a tensor.

Usage: python -m tests.programs.soak [OPERATIONS] [SEED]

A second cache with another pool and policy gets the same operations, and must give the same bits.
Half of the operations go to a packed cache, whose sequences come and go.
The seed also picks the prefill mode: 0 is sparse, 1 dense and 2 stepwise.
"""

import copy
import random
import resource
import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch

from kvstream_torch import StreamingCache
from kvstream_torch._base.options import PREFILLS
from tests.helpers import dense_attention, random_qkv, relative_error, same_bits
from tests.hf.models import build
from tests.programs.packed_soak import PackedSoak

WEIGHTS = {
    "decode": 40,
    "draft": 16,
    "append": 8,
    "prefill": 4,
    "crop": 8,
    "reorder": 10,
    "copy": 4,
    "fork": 2,
    "reserve": 1,
    "switch": 4,
    "save_and_load": 2,
    "reset": 0.5,
}
POOLS = [
    {"resident": 4096},
    {"resident": 96, "evict": "lrfu"},
    {"resident": 256, "evict": "forecast"},
]
BUDGET, LONGEST = 384, 900


class Soak:
    def __init__(self, seed, folder):
        torch.manual_seed(seed)
        self.rng, self.path = random.Random(seed), Path(folder) / "cache"
        self.model = build("llama", num_hidden_layers=1)
        self.mode = PREFILLS[seed % len(PREFILLS)]
        options = {"format": "fp16", "budget": BUDGET, "prefill": self.mode}
        self.caches = [StreamingCache(self.model, **options, **pool) for pool in POOLS[:2]]
        self.parked = None
        self.reset()

    @property
    def streams(self):
        return [cache.streams[0] for cache in self.caches]

    def new_tokens(self, count):
        q, k, v = random_qkv(count, batch=len(self.kv))
        mask = torch.rand(len(q), count) > self.rng.choice([-1, -1, 0.3])
        self.kv = torch.cat([self.kv, torch.stack([k, v], 1)], 3)
        self.mask = torch.cat([self.mask, mask], 1)
        return q, k, v, mask

    def attend(self, count):
        q, k, v, mask = self.new_tokens(count)
        pages, times = [], None
        with self.streams[0].register_select_hook(lambda selected: pages.append(selected.pages)):
            out, twin = (stream(q, k, v, mask=mask) for stream in self.streams)
        assert same_bits(out, twin)
        cells = self.mask.cumsum(1)
        visible = self.mask[:, None] & (cells[:, None] <= cells[:, -count:, None]) & mask[..., None]
        visible = visible[:, None].repeat(1, 4, 1, 1)
        if count == 1 and pages:  # of the sealed cells, only the selected pages
            page = (cells - 17).div(16, rounding_mode="floor")
            sealed = (page >= 0) & (page < (cells[:, -1:] - 80).clamp(min=0) // 64 * 4)
            matches = page[:, None, :, None] == pages[0][:, :, None]  # [batch, heads, cells, pages]
            selected, stream = matches.any(-1), self.streams[0]
            boosts = stream._layer.selector.buffers(stream._rows._single, 2).choice.boosts
            boosts = boosts[..., : matches.shape[3]].where(matches & sealed[:, None, :, None], 0)
            times = boosts.sum(-1).exp2().repeat_interleave(2, 1)[:, :, None]
            visible &= (selected | ~sealed[:, None]).repeat_interleave(2, 1)[:, :, None]
            assert visible.sum(-1).max() <= BUDGET
        dense = cells.max() <= BUDGET or (count > 16 and self.mode == "dense")
        if (count == 1 or dense) and mask.any():
            expected = dense_attention(q, *self.kv.unbind(1), visible, times=times)
            assert relative_error(out, expected) < 0.002

    def decode(self):
        self.attend(1)

    def draft(self):
        self.attend(count := self.rng.randint(2, 16))
        self.crop(self.rng.randint(0, count))

    def prefill(self):
        self.attend(self.rng.randint(17, 80))

    def append(self):
        _, k, v, mask = self.new_tokens(self.rng.randint(1, 300))
        for stream in self.streams:
            stream.append(k, v, mask)

    def crop(self, count=None):
        length = self.mask.shape[1]
        count = int(length * self.rng.random() ** 3) if count is None else count
        self.kv, self.mask = self.kv[:, :, :, : length - count], self.mask[:, : length - count]
        for cache in self.caches:
            cache.crop(-count)

    def reorder(self):
        rows = torch.randint(len(self.kv), (self.rng.choice([len(self.kv), 1, 2, 3]),))
        self.kv, self.mask = self.kv[rows], self.mask[rows]
        for cache in self.caches:
            cache.reorder_cache(rows)

    def copy(self):
        self.parked = copy.deepcopy(self.caches), self.kv, self.mask

    def fork(self):
        for stream in self.streams:
            stream._hold(stream._snapshots(), stream._real())

    def reserve(self):
        self.rng.choice(self.streams).reserve(self.rng.randint(0, LONGEST))

    def switch(self):
        if self.parked:
            current = self.caches, self.kv, self.mask
            (self.caches, self.kv, self.mask), self.parked = self.parked, current

    def save_and_load(self):
        self.caches[1].save(self.path)
        self.caches[1] = StreamingCache.load(self.path, self.model, **self.rng.choice(POOLS))

    def reset(self):
        batch = self.rng.randint(1, 3)
        self.kv, self.mask = (
            torch.zeros(batch, 2, 2, 0, 32),
            torch.zeros(batch, 0, dtype=torch.bool),
        )
        for cache in self.caches:
            cache.reset()

    def run(self, operations):
        done = Counter(
            names := self.rng.choices(list(WEIGHTS), list(WEIGHTS.values()), k=operations)
        )
        for name in names:
            getattr(self, name)()
            self.crop(max(self.mask.shape[1] - LONGEST, 0))
            for cache, stream in zip(self.caches, self.streams, strict=True):
                assert cache.get_seq_length() == self.mask.shape[1]
                assert cache.stats().host_bytes < 2**23
                stream._check()
        return done


def main(operations=100_000, seed=0):
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        soak, packed, peaks = Soak(seed, folder), PackedSoak(seed), []
        for tenth in range(1, 11):
            soak.run(operations // 20)
            packed.run(operations // 20)
            peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
            print(f"{tenth * operations // 10} operations: peak {peaks[-1]:.0f} MiB", flush=True)
    assert peaks[-1] < peaks[1] + 32, "memory grew"


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
