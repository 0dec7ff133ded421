"""One layer's store, selector and pool, over a fixed number of rows."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from .._base.options import Options
from .._base.tensors import on_device, tensor_bytes
from ..kernels.buffers import Query, Step
from ..kernels.layout import COVERAGE_UNIT, HISTORY, MAX_QUERIES, round_up, sealed_groups
from ..kernels.policy import FORECAST
from .backends import kernels_for
from .commit import Change, assignment, commit, require
from .hooks import Hook, call_hooks
from .latent import Expansion
from .pool import Pool
from .prefill import PromptChunk, prefill, reads_expanded
from .selector import Selector, bits_between
from .snapshot import Snapshot
from .stats import Stats, hit_rate
from .store import GROWTH, Store


class LayerShape(NamedTuple):
    options: Options
    kv_heads: int
    head_dim: int
    dtype: torch.dtype
    device: torch.device
    latent: int = 0  # how many of a key's first channels are its value; 0 if values are stored
    first_head: int = 0  # the KV heads that earlier tensor-parallel ranks hold


@dataclass(slots=True)
class Attention:
    """One layer's inputs and output, for a step's entries or for one chunk. The queries belong to
    the last of the new tokens."""

    query: Query
    kv: tuple[Tensor, Tensor]  # [B, H, tokens, head_dim]; for a latent, the keys twice
    out: Tensor  # [B, queries, H * G, value_dim]
    reader: int  # among the model layers that share kv. The first appends it; the rest attend
    hooks: Collection[Hook] = ()
    appended: bool = False  # the caller has done so already
    expansion: Expansion | None = None  # with it, q and out have the model's own sizes


class Layer:
    """Its owner knows the lengths. Only `stats`, `check` and select hooks wait for the device.

    A step writes only past a row's length, since the window's ring has room to spare. A chunk may
    overwrite the whole ring, so the layer keeps a copy until the pass has ended.
    """

    def __init__(self, shape: LayerShape, rows: int) -> None:
        self.shape, self.options = shape, shape.options
        layout, device = self.options.layout(shape.head_dim, shape.latent), shape.device
        pools = rows, shape.kv_heads
        kernels = kernels_for(self.options, layout, device)
        self.store = Store(layout, kernels, pools, shape.dtype, device, shape.first_head)
        self.selector = Selector(self.store, self.options)
        self.pool = Pool(pools, layout.page_bytes, self.options, device)
        # Cells that prefill's queries attended to, and those queries.
        self.prefill_tally = torch.zeros(2, dtype=torch.int64, device=device)
        # Each row's window before its last stepwise chunk, for later readers of the same keys.
        self._earlier_windows: list[Tensor | None] = [None] * rows
        self._before_chunk: dict[int, tuple[Tensor | None, list[Tensor]]] = {}  # window, histories
        # The most cells that a row has had, if its histories still hold what was chosen for them.
        self._reached = [0] * rows
        self.step_heads: tuple[int, int] | None = None  # of a KV head's queries, and of indices

    def widen(self, cells: int) -> None:
        """Lets the table name this many cells in a row."""
        if cells > (room := self.store.room):
            # A sixteenth more each time bounds both the copying and the unused room.
            self.store.widen(max(round_up(cells, GROWTH), room * 17 // 16 // GROWTH * GROWTH))

    @property
    def fitted(self) -> bool:
        """A long input widens the table alone. The selector and the pool follow at a step."""
        return self.pool.slot_of.shape[2] >= self.store.pages

    def fit(self) -> None:
        if not self.fitted:
            self.selector.fit()
            self.pool.fit(self.store.pages)

    def shrinking(self) -> list[Change]:
        """Gives back the pools and scratch of a layer whose rows are all vacant."""
        store, options = self.store, self.options
        pool = Pool(self.pool.cursor.shape, store.layout.page_bytes, options, store.device)
        selector = Selector(store, options, self.selector.scratch)
        pool.counters, selector.coverage = self.pool.counters, self.selector.coverage
        table = store.table[:, :0].clone()
        return [assignment(store, table=table), assignment(self, pool=pool, selector=selector)]

    def step(
        self,
        step: Step,
        call: Attention,
        mark: Callable[[Tensor], None] | None = None,
        marked: int = 1,
    ) -> None:
        """Decodes up to 16 tokens for each entry, in a fixed number of launches.
        Without a selector, `mark` fills in the cells that `marked` heads' queries see."""
        if call.expansion:
            return self._absorbed(call, lambda inner: self.step(step, inner, mark, marked))
        store, pool, kernels = self.store, self.pool, self.store.kernels
        if not (call.reader or call.appended):
            kernels.append(store, step, *call.kv)
        selection = self.selector.pick(step, call.query, call.reader, mark, marked)
        if call.hooks:
            call_hooks(call.hooks, selection, len(store.groups))
        try:
            kernels.resolve(pool, selection)
            kernels.fetch(store, pool, selection)
            kernels.attend(store, pool, call.query, selection, call.out)
        except BaseException:  # a slot may be assigned and not filled
            commit([pool.empty])
            raise

    def _absorbed(self, call: Attention, attend: Callable[[Attention], None]) -> None:
        assert call.expansion is not None
        layout = self.store.layout
        query = replace(call.query, q=call.expansion.absorb(call.query.q, layout.head_dim))
        mixed = call.out.new_empty(*call.out.shape[:3], layout.latent)
        attend(replace(call, query=query, out=mixed, expansion=None))
        call.out.copy_(call.expansion.project(mixed))

    def prefill(
        self, chunk: PromptChunk, call: Attention, named: Tensor | None = None, causal: int = 1
    ) -> None:
        """Reads more than 16 tokens of one row, past the pool. `named` [H or 1, queries, n] lists
        the cells that each query sees, when there is no selector. `causal` is a Feed's."""
        expansion, tokens = call.expansion, call.kv[0].shape[2]
        if expansion and not (
            named is None
            and reads_expanded(self.store, self.options, chunk, tokens, call.query, expansion)
        ):
            return self._absorbed(call, lambda inner: self.prefill(chunk, inner, named, causal))
        self._keep_row(chunk.row, chunk.past)
        if chunk.stepwise:
            return self._prefill_stepwise(chunk, call)
        store, (row, past), (k, v) = self.store, chunk[:2], (part[0] for part in call.kv)
        if not call.reader:
            store.seal(row, past, k, v)
        held, first = past + tokens if call.reader else past, tokens - call.query.q.shape[2]
        for options, start, end in self._readings(past, first, tokens, causal):
            asked, kv = slice(start - first, end - first), (k[:, :end], v[:, :end])
            query, out = replace(call.query, q=call.query.q[:, :, asked]), call.out[0, asked]
            part = chunk._replace(ending=max(chunk.ending - (tokens - end), min(chunk.ending, 1)))
            tally = prefill(store, options, part, held, query, kv, named, out, expansion)
            self.prefill_tally += tally
        if not call.reader:
            store.keep_raw(row, past, k, v)
            self.selector.forget(row, past, past + tokens)

    def _readings(
        self, past: int, first: int, tokens: int, causal: int
    ) -> list[tuple[Options, int, int]]:
        """How a chunk's queries from `first` on attend. In sparse prefill neighbours choose their
        pages together, so the tokens after the first whose output is read attend densely."""
        options, split = self.options, tokens
        if options.prefill == "sparse" and 0 < options.limit < past + tokens:
            split = max(tokens - causal + 1, first) if causal < tokens else first
        parts = (options, first, split), (replace(options, prefill="dense"), split, tokens)
        return [part for part in parts if part[1] < part[2]]

    def _prefill_stepwise(self, chunk: PromptChunk, call: Attention) -> None:
        """Decodes the queries in turn. Nothing is resolved, so the pool and traces see nothing."""
        store, selector, (row, past), (k, v) = self.store, self.selector, chunk[:2], call.kv
        self.fit()
        window, earlier = store.window[row], self._earlier_windows[row]
        if not call.reader:
            self._earlier_windows[row] = self._before_chunk[row][0]
        elif earlier is not None:  # go through the same cells again
            window.copy_(earlier)
        tokens, q = k.shape[2], call.query.q
        unasked = tokens - q.shape[2]
        starts = [*range(0, unasked, MAX_QUERIES), *range(unasked, tokens, MAX_QUERIES)]
        for first, end in zip(starts, [*starts[1:], tokens], strict=True):
            entry = torch.arange(
                past + first - 1, past + end + 1, dtype=torch.int32, device=k.device
            )
            entry[:1].fill_(row)
            step, asked = Step(entry[None]), slice(first - unasked, end - unasked)
            store.kernels.append(store, step, k[:, :, first:end], v[:, :, first:end])
            if first >= unasked:
                query = replace(call.query, q=q[:, :, asked])
                selection = selector.pick(step, query, call.reader)
                selection.misses.counts.zero_()  # or attend might fetch an earlier step's
                store.kernels.attend(store, self.pool, query, selection, call.out[:, asked])

    def extend(self, row: int, past: int, k: Tensor, v: Tensor) -> None:
        """Stores a chunk of cells [H, n, head_dim] without attending."""
        self._keep_row(row, past)
        self.store.extend(row, past, k, v)
        self.selector.forget(row, past, past + k.shape[1])

    def _keep_row(self, row: int, past: int) -> None:
        if row not in self._before_chunk:
            window, pages = self.store.window[row].clone() if past else None, self._pages(past)
            histories = [bits[row, :, :pages].clone() for bits in self.selector.histories]
            self._before_chunk[row] = window, histories

    def restore_rows(self) -> None:
        """Undoes the open pass's chunks."""
        for row, (window, histories) in self._before_chunk.items():
            if window is not None:
                self.store.window[row] = window
            for bits in self.selector.histories:
                bits[row].zero_()
            self._copy_histories(row, histories)

    def end_pass(self) -> None:
        self._before_chunk = {}

    def truncation(self, row: int, old: int, new: int) -> Change:
        """Going back a little launches nothing, unless it unseals a group: the next queries
        overwrite what was chosen for the cells that go."""
        rewind, reached = self.store.truncation(row, old, new), max(self._reached[row], old)
        unseals = sealed_groups(new) < sealed_groups(old)
        forgets = unseals or reached - new >= HISTORY

        def truncate() -> None:
            rewind()
            if forgets:
                self.selector.forget(row, new, reached)
            if unseals:
                self.pool.truncate(row, self._pages(new), self._pages(old))
            self._reached[row] = 0 if forgets else reached

        return truncate

    def _pages(self, cells: int) -> int:
        return sealed_groups(cells) * self.store.layout.group_pages

    def snapshot(self, row: int, cells: int) -> Snapshot:
        store, groups, pages = self.store, sealed_groups(cells), self._pages(cells)
        history = torch.stack([bits[row, :, :pages] for bits in self.selector.histories])
        if self._reached[row] > cells:
            history &= ~bits_between(cells, self._reached[row])
        forecast = (
            self.pool.scores[row, :, :pages].clone() if self.pool.policy == FORECAST else None
        )
        return Snapshot(
            layout=store.layout,
            device=store.device,
            cells=cells,
            raw_from=store.raw_from[row],
            groups=store.share(row, groups),
            addresses=store.table[row, :groups].clone(),
            window=store.window[row].clone(),
            history=history,
            forecast=forecast,
        )

    def load(self, row: int, snapshot: Snapshot) -> None:
        """Gives a vacant row a sequence, whose groups it shares. `vacate` undoes any part of it."""
        store, window = self.store, snapshot.window
        ours = store.layout, store.device, store.window.dtype, store.heads
        if (snapshot.layout, snapshot.device, window.dtype, len(window)) != ours:
            raise ValueError("the prefix was made with another format, shape, dtype or device")
        self.widen(snapshot.cells)
        store.fill(row, snapshot.groups, snapshot.addresses, window, snapshot.raw_from)
        self.selector.fit()
        self.selector.histories_to(len(snapshot.history) - 1)
        self._copy_histories(row, snapshot.history)
        if snapshot.forecast is not None and self.pool.policy == FORECAST:
            self.pool.fit_scores(store.pages)
            _copy_in(self.pool.scores[row], snapshot.forecast)

    def _copy_histories(self, row: int, saved: Iterable[Tensor]) -> None:
        for bits, own in zip(self.selector.histories, saved, strict=False):
            _copy_in(bits[row], own)

    def vacate(self, row: int, cells: int) -> None:
        """Leaves nothing of a row's sequence but its counters, and allocates nothing."""
        for history in self.selector.histories:
            history[row, :, : self._pages(cells)].zero_()
        self.pool.vacate(row, self._pages(cells))
        self.store.vacate(row)
        self._earlier_windows[row], self._reached[row] = None, 0

    def reordering(
        self, order: list[int], cells: list[int], wanted: Mapping[int, int]
    ) -> list[Change]:
        """As the store's."""
        store, rows = self.store, on_device(order, self.store.device, torch.int64)
        changes, kept = store.reordering(rows, order, cells, wanted)
        if len(order) != len(cells):  # the pools move with their rows
            kept = [sealed_groups(cells[row]) for row in order]
        reached = [self._reached[row] for row in order]
        return [
            *changes,
            self.selector.reordering(rows),
            self.pool.reordering(rows, [groups * store.layout.group_pages for groups in kept]),
            assignment(self, _earlier_windows=[None] * len(order), _reached=reached),
        ]

    def copy_pool(self, other: "Layer") -> None:
        """From a layer with the same sequences. The counters come along."""
        self.store.widen(other.store.room)
        self.selector.fit()
        self.pool, self.prefill_tally = deepcopy(other.pool), other.prefill_tally.clone()
        self.selector.coverage.copy_(other.selector.coverage)

    def own_bytes(self) -> int:
        """On the device, without the digests, which belong to groups that may be shared."""
        held = *vars(self.store).values(), *vars(self.pool).values(), *self._earlier_windows
        return tensor_bytes(self.prefill_tally, *held) + self.selector.device_bytes()

    def stats(self) -> Stats:
        store = self.store
        lookups, misses, overflows = self.pool.counters.sum((0, 1)).tolist()
        covered, queries = self.selector.coverage.sum((0, 1)).tolist()
        groups = len(set().union(*store.groups))
        estimated = queries and self.options.selector  # indices say nothing of what they leave out
        return Stats(
            lookups=lookups,
            misses=misses,
            overflows=overflows,
            hit_rate=hit_rate(lookups, misses),
            bytes_read=misses * store.layout.page_bytes,
            host_bytes=groups * store.arena.host_bytes,
            device_bytes=self.own_bytes() + groups * store.arena.device_bytes,
            coverage=covered / COVERAGE_UNIT / queries if estimated else None,
        )

    def check(self, cells: Sequence[int]) -> None:
        """Raises AssertionError unless store, selector and pool agree with these lengths."""
        self.store.check(cells)
        self.pool.check()
        self.pool.check_contents(self.store, cells)
        for bits in self.selector.histories:
            fits = self.pool.slot_of.shape[2] <= bits.shape[2] <= self.store.pages
            require(fits and bits.shape[:2] == self.store.window.shape[:2], "the selector fits")
            unsealed = (bits[row, :, self._pages(count) :] for row, count in enumerate(cells))
            require(not any(part.any() for part in unsealed), "only sealed pages were chosen")


def _copy_in(target: Tensor, saved: Tensor) -> None:
    """Into the first pages of [H, pages]."""
    target[:, : saved.shape[1]].copy_(saved, non_blocking=True)
