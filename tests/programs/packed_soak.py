"""Admits, forks, feeds, cuts and releases the rows of a packed cache at random.

Each sequence has a twin alone in a KVStream with another pool, and both must give the same bits.
"""

import random

from kvstream_torch import KVStream
from kvstream_torch._base.options import PREFILLS
from tests.helpers import random_qkv, same_bits
from tests.stream.packing import pack, packed_cache, run_pass

WEIGHTS = {"feed": 50, "abort": 3, "admit": 6, "fork": 8, "release": 12, "truncate": 8, "trim": 1}
ROWS, LONGEST = 5, 1024


class PackedSoak:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.options = {"budget": 256, "prefill": PREFILLS[seed % len(PREFILLS)]}
        tokens = LONGEST if seed % 2 else None
        self.cache = packed_cache(ROWS, tokens, resident=96, evict="lrfu", **self.options)
        self.twins = {}

    def inputs(self, choices):
        rows = self.rng.sample(list(self.twins), self.rng.randint(0, len(self.twins)))
        counts = {row: self.rng.choice(choices) for row in rows}
        return {r: random_qkv(n) for r, n in counts.items() if self.cache.length(r) + n <= LONGEST}

    def feed(self):
        padded = self.rng.random() < 0.3
        mixed = [1, 1, self.rng.randint(2, 16), self.rng.randint(2, 16), self.rng.randint(17, 200)]
        if inputs := self.inputs([1] if padded else mixed):
            for row, out in run_pass(self.cache, inputs, ROWS if padded else None).items():
                assert same_bits(out, self.twins[row](*inputs[row]))

    def abort(self):
        if inputs := self.inputs([20, 150]):
            plan = self.cache.begin([(row, qkv[0].shape[2]) for row, qkv in inputs.items()])
            self.cache.attend(plan, 0, *pack(inputs.values()))
            self.cache.abort(plan)

    def admit(self, prefix=None, snapshots=()):
        if self.cache.free_rows:
            twin = KVStream(2, 32, **self.options)
            twin._prompt_length = self.rng.randint(1, LONGEST)
            twin._hold(snapshots)
            self.twins[self.cache.admit(twin._prompt_length, prefix)] = twin

    def fork(self):
        for row in self.some_row():
            length = self.shorter(row)
            theirs = [snapshot.cut(length) for snapshot in self.twins[row]._snapshots()]
            self.admit({0: self.cache.snapshot(row)[0].cut(length)}, theirs)

    def release(self):
        for row in self.some_row():
            self.cache.release(row)
            del self.twins[row]

    def truncate(self):
        for row in self.some_row():
            self.twins[row].truncate(length := self.shorter(row))
            self.cache.truncate(row, length)

    def trim(self):
        self.cache.trim()

    def some_row(self):
        return self.rng.sample(list(self.twins), min(len(self.twins), 1))

    def shorter(self, row):
        return round(self.cache.length(row) * (1 - self.rng.random() ** 4))

    def run(self, operations):
        for name in self.rng.choices(list(WEIGHTS), list(WEIGHTS.values()), k=operations):
            getattr(self, name)()
            self.cache.check()
            assert all(self.cache.length(row) == twin.length for row, twin in self.twins.items())
