"""A layer whose rows advance together, with padding: what KVStream shows of the core."""

from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._base.tensors import is_capturing, on_device, tensor_bytes
from ..kernels.buffers import Step
from ..kernels.layout import MAX_QUERIES, round_up
from .journal import Journal, require
from .layer import Attention, Layer, LayerShape
from .positions import Positions
from .prefill import PromptChunk
from .snapshot import Snapshot
from .stats import Stats
from .store import GROWTH


class EqualRows:
    """Its public methods are all or nothing: each is one run of its journal."""

    def __init__(self, shape: LayerShape, batch: int) -> None:
        self.journal, self.device = Journal(), shape.device
        self.layer = Layer(shape, batch, self.journal)
        self.positions = Positions((batch, shape.kv_heads), shape.device, self.journal)
        self.reserved = 0  # positions below which the capacity never falls
        self.prepared = False  # by `reserve`, for steps that allocate nothing
        self.captured = False  # by a CUDA graph, which holds the buffers' addresses
        self.told_of_replays = False  # the graph's owner says how far they have gone
        self._single = self._new_step(1)  # kept, so that a decode step allocates nothing
        self._step_heads: tuple[int, int] | None = None  # of a KV head's queries, and of indices

    @property
    def length(self) -> int:
        if self.captured and not self.told_of_replays and not is_capturing(self.device):
            self.positions.synchronize()
        return self.positions.length

    def replayed(self, length: int) -> None:
        self.positions.length, self.told_of_replays = length, True

    def attend(
        self,
        call: Attention,
        mask: Tensor | None,
        indices: Tensor | None,
        prompt_length: int | None,
    ) -> None:
        if indices is not None and indices.dim() == 3:
            indices = indices[:, None]
        if (tokens := call.kv[0].shape[2]) > 1:
            self.journal.run(self._expect_steps, call, indices)
        if tokens <= MAX_QUERIES:
            self.journal.run(self._step, call, mask, indices)
        else:
            self._change(self._prefill, call, mask, indices, prompt_length)

    def append(self, k: Tensor, v: Tensor, mask: Tensor | None) -> None:
        self._change(self._append, k, v, mask)

    def reserve(self, positions: int, recapture: bool = False, room: int = 0) -> None:
        self._change(self._reserve, positions, recapture, room)

    def truncate(self, length: int) -> None:
        self._change(self._truncate, length)

    def reorder(self, order: list[int]) -> None:
        self._change(self._reorder, order)

    def hold(self, snapshots: Sequence[Snapshot], real: Tensor | None) -> None:
        self._change(self._hold, snapshots, real)

    def snapshots(self) -> list[Snapshot]:
        self._catch_up()
        return [self.layer.snapshot(*row) for row in enumerate(self.positions.cells)]

    def _catch_up(self) -> None:
        """Waits for the device only if it knows something that the host does not."""
        unseen_replays = self.captured and not self.told_of_replays
        if unseen_replays or self.positions.unseen_mask or self.layer.options.selector is None:
            self.positions.synchronize()

    def _change(self, operation: Callable[..., None], *args: Any) -> None:
        self._catch_up()
        self.journal.run(operation, *args)

    def _step(self, call: Attention, mask: Tensor | None, indices: Tensor | None) -> None:
        """Decodes up to 16 tokens, and never waits for the device unless there are hooks."""
        layer, positions, start = self.layer, self.positions, self.length
        tokens, queries = 0 if call.reader else call.kv[0].shape[2], call.out.shape[1]
        if is_capturing(self.device):
            self.begin_capture(start + tokens)
        self.journal.on_failure(self._retract, start, tokens)
        if call.hooks:
            self.journal.keep_contents(layer.selector.coverage)
        if start + tokens > positions.capacity or not layer.fitted:
            self._grow(start + tokens)
        kernels, width = layer.store.kernels, call.kv[0].shape[2]
        step = self._single if width == 1 else self._new_step(width)
        if tokens:
            positions.stepped(tokens, mask is not None)
            kernels.advance(positions, mask, step)
        if queries < width and tokens:  # the model asks only about the last tokens
            kernels.append(layer.store, step, *call.kv)
            call = replace(call, appended=True)
        if queries < width or (call.reader and width > 1):
            step = self._last_step(queries)
        if indices is None:
            layer.step(step, call)
        else:
            layer.step(step, call, partial(kernels.mark, positions, indices), indices.shape[1])

    def _new_step(self, tokens: int) -> Step:
        counts = self.positions.counts
        return Step(counts.new_empty(len(counts), 2 + tokens))

    def _last_step(self, tokens: int) -> Step:
        """The entries of the last positions, by the device's own lengths."""
        counts, lengths = self.positions.counts, self.positions.lengths
        places = lengths[:, None] + torch.arange(-tokens, 1, device=self.device)
        rows = torch.arange(len(counts), dtype=torch.int32, device=self.device)
        return Step(torch.cat([rows[:, None], counts.gather(1, places.clamp(min=0))], 1))

    def _retract(self, start: int, tokens: int) -> None:
        self.positions.return_to(start)
        for row, cells in enumerate(self.positions.cells):
            self.layer.retract(row, cells, tokens)

    def begin_capture(self, positions: int) -> None:
        if positions > self.positions.capacity or not self.layer.fitted:
            raise ValueError(
                "a stream cannot grow while a CUDA graph is captured; first call reserve() with "
                "the longest length that the graph will reach, and take one step"
            )
        self.captured, self.reserved = True, self.positions.capacity

    def _prefill(
        self,
        call: Attention,
        mask: Tensor | None,
        indices: Tensor | None,
        prompt_length: int | None,
    ) -> None:
        (k, v), q, layer = call.kv, call.query.q, self.layer
        tokens, queries = k.shape[2], q.shape[2]
        start = self.length - (tokens if call.reader else 0)
        shape = PromptChunk.of(layer.options, 0, start, tokens, prompt_length)
        for row, past, real in self._real_tokens(start, tokens, mask, appends=not call.reader):
            own = slice(row, row + 1)
            asked = real if isinstance(real, slice) else real[-queries:]
            named = None
            if indices is not None:
                named = self.positions.cells_named(row, indices[row][:, asked].long())
            query = replace(call.query, q=q[own, :, asked])
            kv, out = (k[own, :, real], v[own, :, real]), call.out[own, asked]
            if kv[0].shape[2]:
                chunk = shape._replace(row=row, past=past)
                layer.prefill(chunk, replace(call, query=query, kv=kv, out=out), named)
            if not isinstance(real, slice):  # then `out` is a copy
                call.out[own] = 0
                call.out[own, asked] = out
        # Memory for the later chunks, now: taken between activations, it fragments the heap.
        if prompt_length and not self.captured and not any(self.positions.padding):
            self._provide(prompt_length)

    def _append(self, k: Tensor, v: Tensor, mask: Tensor | None) -> None:
        for row, past, real in self._real_tokens(self.length, k.shape[2], mask, appends=True):
            self.layer.extend(row, past, k[row][:, real], v[row][:, real])

    def _real_tokens(
        self, start: int, tokens: int, mask: Tensor | None, appends: bool
    ) -> Iterator[tuple[int, int, Tensor | slice]]:
        """Makes room for a long input. Gives each row, its earlier cells, and its real tokens."""
        positions, pasts = self.positions, self.positions.cells
        added = [tokens] * len(pasts) if mask is None else mask.sum(1).tolist()
        if appends:
            end = start + tokens
            self._provide(end, [end - old - new for old, new in zip(pasts, added, strict=True)])
            positions.extend(tokens, mask, added)
        else:
            pasts = [cells - new for cells, new in zip(pasts, added, strict=True)]
        for row, (past, count) in enumerate(zip(pasts, added, strict=True)):
            yield row, past, slice(None) if mask is None or count == tokens else mask[row]

    def _reserve(self, positions: int, recapture: bool, room: int) -> None:
        self.journal.keep_attributes(self, self.layer.selector)
        if recapture:
            self.captured = self.told_of_replays = False
        self.reserved = max(self.reserved, positions)
        self._widen(room)
        self._grow(positions)
        self.prepared |= bool(positions or room)
        self._provide_scratch()

    def _expect_steps(self, call: Attention, indices: Tensor | None) -> None:
        """A prompt shows the shape of the steps that will follow it."""
        members = call.query.q.shape[1] // call.kv[0].shape[1]
        self._step_heads = members, 1 if indices is None else indices.shape[1]
        self.layer.selector.histories_to(call.reader)
        self._provide_scratch()

    def _provide_scratch(self) -> None:
        """After `reserve` and a prompt, no step allocates anything that outlives it. The CUDA
        graphs of torch.compile require that even of their first, uncaptured run."""
        if self._step_heads and self.prepared and not self.captured:
            members, marked = self._step_heads
            self.layer.selector.buffers(self._single, members, marked)

    def _grow(self, positions: int) -> None:
        self._provide(positions)
        self.layer.fit()

    def _provide(self, positions: int, padding: list[int] | None = None) -> None:
        """Makes room for this many positions, of which each row's `padding` need none."""
        self._set_capacity(max(self.positions.capacity, round_up(positions, GROWTH)), padding)

    def _set_capacity(self, capacity: int, padding: list[int] | None = None) -> None:
        self._widen(capacity)
        store, absent = self.layer.store, padding or self.positions.padding
        store.provide({row: capacity - count for row, count in enumerate(absent)})
        self.positions.set_capacity(capacity, store.room)

    def _widen(self, positions: int) -> None:
        if self.captured and positions > (room := self.layer.store.room):
            raise _frozen(f"it cannot grow past {room} tokens")
        self.layer.widen(positions)

    def _refit(self) -> None:
        """Replaces the spare groups that a change has dropped."""
        wanted = round_up(max(self.reserved, self.positions.length), GROWTH)
        self._set_capacity(min(self.positions.capacity, wanted))

    def _truncate(self, length: int) -> None:
        before = self.positions.cells
        self.positions.move_to(length)
        for row, (old, new) in enumerate(zip(before, self.positions.cells, strict=True)):
            self.layer.truncate(row, old, new)
        self._refit()

    def _reorder(self, order: list[int]) -> None:
        resized = len(order) != len(self.positions.padding)
        if self.captured and resized:
            raise _frozen("its batch cannot change size")
        rows = on_device(order, self.device, torch.int64)
        self.positions.reorder(rows, order)
        self.layer.reorder(rows, order, self.positions.cells)
        if resized:
            self.journal.keep_attributes(self)
            self._single = self._new_step(1)
        self._refit()

    def _hold(self, snapshots: Sequence[Snapshot], real: Tensor | None) -> None:
        """With no snapshots, every row becomes empty. No buffer moves unless it must grow."""
        positions, layer = self.positions, self.layer
        cells = [snapshot.cells for snapshot in snapshots] or [0] * len(positions.padding)
        length = max(cells) if real is None else real.shape[1]
        padding = [length - count for count in cells]
        self._widen(length)
        for row, count in enumerate(positions.cells):
            layer.vacate(row, count)
        for row, snapshot in enumerate(snapshots):
            layer.load(row, snapshot)
        if real is None and any(padding):
            starts = on_device(padding, self.device, torch.int64)
            real = torch.arange(length, device=self.device) >= starts[:, None]
        positions.move_to(0)
        self.journal.keep_attributes(self)
        self.reserved = 0
        self._set_capacity(round_up(length, GROWTH), padding)
        positions.extend(length, None if real is None else real.to(self.device), cells)

    def read(self, out: Tensor) -> None:
        """Fills the real positions of out [B, H, 2, length, head_dim]."""
        self._catch_up()
        store, length = self.layer.store, self.positions.length
        for row, cells in enumerate(self.positions.cells):
            if cells == length:
                store.read(row, cells, 0, out[row])
            else:
                kv = torch.empty_like(out[row, :, :, :cells])
                store.read(row, cells, 0, kv)
                out[row][:, :, self.positions.real(length)[row]] = kv

    def copy(self) -> "EqualRows":
        """Shares the sealed groups, and copies all else, the pool too."""
        snapshots, layer = self.snapshots(), self.layer
        copy = EqualRows(layer.shape, len(snapshots))
        copy.journal.run(copy.layer.store.widen, layer.store.room)
        copy.hold(snapshots, self.positions.real(self.positions.length))
        copy.layer.pool, copy.layer.prefill_tally = deepcopy(layer.pool), layer.prefill_tally
        copy.layer.selector.coverage.copy_(layer.selector.coverage)
        return copy

    def own_bytes(self) -> int:
        """What this view adds to its layer's device memory."""
        return tensor_bytes(self._single.entries, *vars(self.positions).values())

    def stats(self) -> Stats:
        self.positions.synchronize()
        self.layer.store.arena.trim()
        stats = self.layer.stats()
        return replace(stats, device_bytes=stats.device_bytes + self.own_bytes())

    def check(self) -> None:
        positions, store = self.positions, self.layer.store
        if self.captured:
            positions.synchronize()
        positions.check()
        self.layer.check(cells := positions.cells_at(positions.length))
        spare = positions.capacity - positions.length
        whole = not any(store.missing(row, count + spare) for row, count in enumerate(cells))
        require(whole, "a row has groups for the whole capacity")
        require(not self.journal.undos, "no operation is half done")


def _frozen(refusal: str) -> ValueError:
    return ValueError(
        f"a CUDA graph holds this stream's addresses, so {refusal}; call "
        "reserve(tokens, recapture=True), then capture a new graph and never replay the old one"
    )
