"""One layer's store, selector and pool, working together on checked inputs."""

from collections.abc import Callable, Collection
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from .._base.options import Options
from .._base.tensors import is_capturing, tensor_bytes
from ..kernels.backend import load_kernels
from ..kernels.buffers import Query
from ..kernels.layout import COVERAGE_UNIT, MAX_QUERIES, MINMAX, round_up, sealed_groups
from ..kernels.policy import POLICIES
from ..kernels.support import check_support
from .backends import choose_backend
from .hooks import Hook, call_hooks
from .journal import require
from .pool import Pool
from .prefill import is_stepwise, prefill
from .prefill.ending import announced_length
from .selector import Selector
from .stats import Stats, hit_rate
from .store import GROWTH, Extension, Store


@dataclass(slots=True)
class Job:
    """What one call attends with. The queries belong to the last positions of kv."""

    query: Query
    kv: tuple[Tensor, Tensor]
    mask: Tensor | None
    indices: Tensor | None
    out: Tensor  # [B, queries, heads, head_dim]
    reader: int  # among the model layers that share kv. The first appends it; the rest attend
    hooks: Collection[Hook]


class Engine:
    """Its public methods are all or nothing: each is one run of the store's journal."""

    def __init__(self, options: Options, store: Store) -> None:
        self.options, self.store = options, store
        self.selector = Selector(store, options)
        batch, heads = store.lengths.shape
        self.pool = Pool((batch, heads), store.layout.page_bytes, options, store.device)
        self.captured = False  # by a CUDA graph, whose replays the host does not see
        # Cells that prefill's queries attended to, and those queries.
        self.prefill_tally = torch.zeros(2, dtype=torch.int64, device=store.device)
        self._earlier_window: Tensor | None = None  # before the last stepwise prefill
        self._step_heads: tuple[int, int] | None = None  # of a KV head's queries, and of indices

    @classmethod
    def empty(
        cls, options: Options, shape: tuple[int, int, int], dtype: torch.dtype, device: torch.device
    ) -> "Engine":
        batch, heads, head_dim = shape
        layout, backend = options.layout(head_dim), choose_backend(options.backend, device)
        check_support(backend, layout, POLICIES[options.evict])
        return cls(options, Store(layout, load_kernels(backend), (batch, heads), dtype, device))

    @property
    def length(self) -> int:
        if self.captured and not is_capturing(self.store.device):
            self.store.sequences.synchronize()
        return self.store.sequences.length

    def attend(self, job: Job) -> None:
        if (tokens := job.kv[0].shape[2]) > 1:
            self.store.journal.run(self._expect_steps, job)
        if tokens <= MAX_QUERIES:
            self.store.journal.run(self._step, job)
        elif is_stepwise(self.options, self.length - (tokens if job.reader else 0), tokens):
            self._change(self._prefill_stepwise, job)
        else:
            self._change(self._prefill, job)

    def append(self, k: Tensor, v: Tensor, mask: Tensor | None) -> None:
        self._change(self._append, k, v, mask)

    def reserve(self, positions: int, recapture: bool = False) -> None:
        self._change(self._reserve, positions, recapture)

    def truncate(self, length: int) -> None:
        self._change(self._truncate, length)

    def reorder(self, rows: list[int]) -> None:
        self._change(self._reorder, rows)

    def _change(self, operation: Callable[..., None], *args: Any) -> None:
        self.store.sequences.synchronize()
        self.store.journal.run(operation, *args)

    def _step(self, job: Job) -> None:
        """Decodes up to 16 tokens, and never waits for the device unless there are hooks."""
        store, pool = self.store, self.pool
        self._begin_step(job)
        if not job.reader:
            store.append(*job.kv, job.mask)
        selection = self.selector.pick(job.query, job.indices, job.reader)
        if job.hooks:
            call_hooks(job.hooks, selection)
        store.journal.on_failure(pool.clear)  # a slot may be assigned, and not yet filled
        store.kernels.resolve(pool, selection)
        store.kernels.fetch(store, pool, selection)
        store.kernels.attend(store, pool, job.query, selection, job.out)

    def _begin_step(self, job: Job) -> None:
        """Makes room, and notes how to take the step back."""
        store, start = self.store, self.length
        tokens = 0 if job.reader else job.kv[0].shape[2]
        if job.out.is_cuda and is_capturing(store.device):
            self._begin_capture(start + tokens)
        store.journal.on_failure(self._retract, start, tokens)
        if job.hooks:
            store.journal.keep_contents(self.selector.coverage)
        if start + tokens > store.capacity or not self._fitted:
            self._grow(start + tokens)

    def _retract(self, start: int, tokens: int) -> None:
        self.store.retract(start, tokens)
        cells = self.store.sequences.cells
        self.selector.forget(cells, [count + tokens for count in cells])

    def _begin_capture(self, positions: int) -> None:
        if positions > self.store.capacity or not self._fitted:
            raise ValueError(
                "a stream cannot grow while a CUDA graph is captured; first call reserve() with "
                "the longest length that the graph will reach, and take one step"
            )
        self.captured, self.store.reserved = True, self.store.capacity

    def _prefill(self, job: Job) -> None:
        store, k = self.store, job.kv[0]
        start, extension = self.length - (k.shape[2] if job.reader else 0), None
        if not job.reader:
            self._keep_addresses(start + k.shape[2])
            extension = store.prepare(*job.kv, job.mask)
        inputs = job.query, job.kv, job.mask, job.indices
        tally = prefill(store, self.options, *inputs, start, job.out)
        store.journal.keep_attributes(self)
        self.prefill_tally = self.prefill_tally + tally
        if extension:
            self._commit(extension)
            # Memory for the later chunks, now: taken between activations, it fragments the heap.
            if not self.captured and not any(store.sequences.padding):
                store.reserve(announced_length() or 0)

    def _prefill_stepwise(self, job: Job) -> None:
        """Decodes the queries in turn. Nothing is resolved, so the pool and traces see nothing."""
        store, selector, (k, v), q = self.store, self.selector, job.kv, job.query.q
        start = self.length - (k.shape[2] if job.reader else 0)
        self._grow(start + k.shape[2])
        store.journal.keep_attributes(self, selector)
        store.journal.keep_contents(store.window, selector.coverage, *selector.histories)
        if job.reader and self._earlier_window is not None:  # go through the same cells again
            store.window.copy_(self._earlier_window)
        else:
            self._earlier_window = store.window.clone()
        store.sequences.move_to(start)
        unasked = k.shape[2] - q.shape[2]
        edges = [*range(0, unasked, MAX_QUERIES), *range(unasked, k.shape[2], MAX_QUERIES)]
        for first, end in pairwise([*edges, k.shape[2]]):
            mask = None if job.mask is None else job.mask[:, first:end]
            store.append(k[:, :, first:end], v[:, :, first:end], mask)
            if first >= unasked:
                query = replace(job.query, q=q[:, :, first - unasked : end - unasked])
                out = job.out.new_empty(len(q), end - first, *job.out.shape[2:])
                selection = selector.pick(query, None, job.reader)
                store.kernels.attend(store, self.pool, query, selection, out)
                job.out[:, first - unasked : end - unasked] = out
        store.sequences.synchronize()

    def _append(self, k: Tensor, v: Tensor, mask: Tensor | None) -> None:
        self._keep_addresses(self.length + k.shape[2])
        self._commit(self.store.prepare(k, v, mask))

    def _commit(self, extension: Extension) -> None:
        before = self.store.sequences.cells
        self.store.commit(extension)
        self._forget(before, self.store.sequences.cells)

    def _forget(self, fewer: list[int], more: list[int]) -> None:
        self.store.journal.keep_contents(*self.selector.histories)
        self.selector.forget(fewer, more)

    def _reserve(self, positions: int, recapture: bool) -> None:
        self.store.journal.keep_attributes(self, self.store, self.selector)
        self.captured &= not recapture
        self.store.reserved = max(self.store.reserved, positions)
        self._grow(positions)
        self._provide_scratch()

    def _expect_steps(self, job: Job) -> None:
        """A prompt shows the shape of the steps that will follow it."""
        selector, indices = self.selector, job.indices
        marked = indices.shape[1] if indices is not None and indices.dim() == 4 else 1
        self._step_heads = job.query.q.shape[1] // job.kv[0].shape[1], marked
        while job.reader >= len(selector.histories):
            selector.histories = [*selector.histories, torch.zeros_like(selector.histories[0])]
        self._provide_scratch()

    def _provide_scratch(self) -> None:
        """After `reserve` and a prompt, no step allocates anything that outlives it. The CUDA
        graphs of torch.compile require that even of their first, uncaptured run."""
        if self._step_heads and self.store.reserved and not self.captured:
            members, marked = self._step_heads
            self.selector.buffers(members, 1, marked)

    @property
    def _fitted(self) -> bool:
        """A long input widens the store alone. The selector and the pool follow at a step."""
        return self.pool.slot_of.shape[2] >= self.store.pages

    def _grow(self, positions: int) -> None:
        self._keep_addresses(positions)
        self.store.reserve(positions)
        if not self._fitted:
            self.store.journal.keep_attributes(self.selector, self.pool)
            self.selector.fit()
            self.pool.fit(self.store.pages)

    def _keep_addresses(self, positions: int) -> None:
        if self.captured and positions > (room := self.store.sequences.room):
            raise _frozen(f"it cannot grow past {room} tokens")

    def _truncate(self, length: int) -> None:
        store, before = self.store, self.store.sequences.cells
        store.truncate(length)
        self._forget(store.sequences.cells, before)
        sealed = [sealed_groups(cells) for cells in store.sequences.cells]
        if sealed != [sealed_groups(cells) for cells in before]:
            self.pool.keep(store.journal)
            self.pool.truncate([groups * store.layout.group_pages for groups in sealed])

    def _reorder(self, rows: list[int]) -> None:
        store, resized = self.store, len(rows) != len(self.store.groups)
        if self.captured and resized:
            raise _frozen("its batch cannot change size")
        index = torch.tensor(rows, device=store.device)
        kept = store.reorder(index)
        if resized:  # the pools move with their rows
            kept = [sealed_groups(cells) for cells in store.sequences.cells]
        store.journal.keep_attributes(self.selector)
        store.journal.keep_contents(*self.selector.histories)
        self.selector.reorder(index)
        self.pool.keep(store.journal)
        self.pool.reorder(index, [groups * store.layout.group_pages for groups in kept])

    def read(self, out: Tensor) -> None:
        """Fills the real positions of out [B, H, 2, length, head_dim]."""
        sequences = self.store.sequences
        sequences.synchronize()
        real = sequences.real(sequences.length)
        for row, cells in enumerate(sequences.cells):
            if cells == sequences.length:
                self.store.read(row, 0, out[row])
            else:
                kv = torch.empty_like(out[row, :, :, :cells])
                self.store.read(row, 0, kv)
                out[row][:, :, real[row]] = kv

    def copy(self) -> "Engine":
        """Shares the sealed groups, and copies all else, the pool too."""
        self.store.sequences.synchronize()
        copy = deepcopy(self)
        copy.captured = False
        return copy

    def fork(self) -> "Engine":
        """Shares the sealed groups, and has an empty pool and no spare room."""
        self.store.sequences.synchronize()
        fork = Engine(self.options, self.store.copy(round_up(self.length, GROWTH)))
        pages = fork.store.pages
        fork.selector.histories = [bits[..., :pages].clone() for bits in self.selector.histories]
        return fork

    def device_bytes(self) -> int:
        """Without the digests, which copies may share."""
        own = tensor_bytes(*vars(self).values(), *vars(self.pool).values())
        return own + self.store.device_bytes() + self.selector.device_bytes()

    def stats(self) -> Stats:
        self.store.sequences.synchronize()
        lookups, misses, overflows = self.pool.counters.sum((0, 1)).tolist()
        covered, queries = self.selector.coverage.sum((0, 1)).tolist()
        chunks = self.store.arena.references
        # Upper bounds and a caller's indices say nothing about the mass that they leave out.
        estimated = queries and self.options.selector and self.store.layout.sketch != MINMAX
        return Stats(
            lookups=lookups,
            misses=misses,
            overflows=overflows,
            hit_rate=hit_rate(lookups, misses),
            bytes_read=misses * self.store.layout.page_bytes,
            host_bytes=sum(chunk.host_bytes for chunk in chunks),
            device_bytes=self.device_bytes() + sum(chunk.device_bytes for chunk in chunks),
            coverage=covered / COVERAGE_UNIT / queries if estimated else None,
        )

    def check(self) -> None:
        """Raises AssertionError unless lengths, table, window, counts and pool all agree."""
        if self.captured:
            self.store.sequences.synchronize()
        self.store.check()
        self.pool.check()
        self.pool.check_contents(self.store)
        for bits in self.selector.histories:
            fits = self.pool.slot_of.shape[2] <= bits.shape[2] <= self.store.pages
            require(fits and bits.shape[:2] == self.store.lengths.shape, "the selector fits")


def _frozen(refusal: str) -> ValueError:
    return ValueError(
        f"a CUDA graph holds this stream's addresses, so {refusal}; call "
        "reserve(tokens, recapture=True), then capture a new graph and never replay the old one"
    )
