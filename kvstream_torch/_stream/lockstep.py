"""A PackedCache whose rows advance together, with padding: what KVStream and StreamingCache show.

A pass opens with the first layer that is called, and ends with the last. Its steps are planned on
the device, so they never wait for a mask, and a CUDA graph can replay them. The cache's lengths
are then corrected from the device whenever an operation needs them exactly.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Protocol, Self
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from .._base.tensors import is_capturing, on_device, tensor_bytes
from ..kernels.buffers import Step
from ..kernels.layout import MAX_QUERIES, round_up
from .commit import Change, assignment, attempt, commit, require
from .layer import Attention, Layer, LayerShape
from .packed import PackedCache
from .pass_plan import Feed, PassPlan
from .positions import Positions
from .prefill import PromptChunk
from .snapshot import Snapshot
from .store import GROWTH


class View(Protocol):
    """Who shows one layer."""

    _events: Counter[str]

    def _renew_ticket(self) -> None: ...


class _Input(NamedTuple):
    """What the first layer of a pass has worked out for the others."""

    plan: PassPlan
    tokens: int  # positions, padding included
    step: Step | None  # None for a chunk
    mask: Tensor | None  # a chunk's
    afterwards: list[Change]


class Lockstep:
    def __init__(self, cache: PackedCache, positions: Positions) -> None:
        self.cache, self.positions, self.device = cache, positions, positions.counts.device
        self.views: WeakValueDictionary[int, View] = WeakValueDictionary()  # by layer
        self.reserved = 0  # positions below which the capacity never falls
        self.captured = False  # by a CUDA graph, which holds the buffers' addresses
        self.held = False  # someone else ends the pass, with `completion` or `abort`
        self._unseen_mask = False  # a step's mask may have left rows shorter than the cache thinks
        self._single = self._new_step(1)  # kept, so that a decode step allocates nothing
        self._input: _Input

    @classmethod
    def of(
        cls, shape: LayerShape, rows: Sequence[Snapshot | None], real: Tensor | None = None
    ) -> Self:
        """One layer, numbered 0. `real` is bool [rows, positions], False for padding, which by
        default comes first."""
        self = cls(PackedCache({}, len(rows)), Positions((len(rows), shape.kv_heads), shape.device))
        self.cache.adopt(0, Layer(shape, len(rows)))
        for snapshot in rows:
            self.cache.admit(0, None if snapshot is None else {0: snapshot})
        cells = self.cells()
        length = max(cells) if real is None else real.shape[1]
        padding = [length - count for count in cells]
        if real is None and any(padding):
            starts = on_device(padding, shape.device, torch.int64)
            real = torch.arange(length, device=shape.device) >= starts[:, None]
        commit(self._growth(length, padding))
        self.positions.advance(length, None if real is None else real.to(shape.device))
        self.positions.length = length
        return self

    @classmethod
    def like(cls, others: Sequence["Lockstep"]) -> Self:
        """With no layer yet, for those of others that `agree`."""
        for other in others:
            if other.captured:
                raise _frozen("one of its layers cannot change alone")
            other.catch_up()
        least = min((other.positions for other in others), key=lambda own: own.capacity)
        positions = least.copy(max(other.positions.faults.shape[1] for other in others))
        self = cls(others[0].cache.without_layers(positions.capacity - positions.length), positions)
        self.reserved = max(other.reserved for other in others)
        return self

    def agrees(self, other: "Lockstep") -> bool:
        """Whether both have the same positions and padding, on one device."""
        if self.device != other.device or self.captured or other.captured:
            return False
        self.catch_up()
        other.catch_up()
        length = self.positions.length
        if (length, self.cells()) != (other.positions.length, other.cells()):
            return False
        return not self.padded() or self.positions.real(length).equal(other.positions.real(length))

    def cells(self) -> list[int]:
        """Each row's: exact after `catch_up`, and otherwise never too few."""
        return [self.cache.length(row) for row in range(self.cache.rows)]

    def length(self, layer: int) -> int:
        """A layer's positions, with those of the open pass if that has reached it."""
        if (plan := self.cache.plan) is None and self.captured and not is_capturing(self.device):
            self.synchronize()
        reached = plan is not None and layer in plan.attended
        return self.positions.length + (self._input.tokens if reached else 0)

    def length_on_device(self, layer: int) -> Tensor:
        length, plan = self.positions.lengths[0].long(), self.cache.plan
        return length if plan is None or layer in plan.attended else length - self._input.tokens

    def padded(self) -> bool:
        """Whether some row is known to hold padding. On a CPU, asking costs no wait."""
        positions = self.positions
        seen = self._unseen_mask and self.device.type == "cpu"
        return (
            min(positions.cells_at(positions.length) if seen else self.cells()) < positions.length
        )

    def catch_up(self) -> None:
        """Waits for the device only if it may know something that the host does not."""
        indexed = any(layer.options.selector is None for layer in self.cache.layers.values())
        if self.captured or self._unseen_mask or indexed:
            self.synchronize()

    def synchronize(self) -> None:
        """The one point where the host learns from the device."""
        length, cells, error = self.positions.report()
        if self.cache.plan is None:
            seen = assignment(self, _unseen_mask=False)
            commit([self.cache.correction(cells), assignment(self.positions, length=length), seen])
        if error:
            raise error

    def attend(
        self,
        index: int,
        call: Attention,
        mask: Tensor | None,
        indices: Tensor | None,
        prompt_length: int | None,
        causal: int,
    ) -> None:
        layer, tokens = self.cache.layers[index], call.kv[0].shape[2]
        if indices is not None and indices.dim() == 3:
            indices = indices[:, None]
        if tokens <= MAX_QUERIES:
            begin = partial(self._begin_step, tokens, mask)
            work = partial(self._step, layer, call, indices)
        else:
            begin = partial(self._begin_chunk, tokens, mask, prompt_length)
            work = partial(self._prefill, layer, call, indices, prompt_length, causal)
        if tokens > 1:  # a prompt shows the shape of the steps that will follow it
            members = call.query.q.shape[1] // call.kv[0].shape[1]
            layer.step_heads = members, 1 if indices is None else indices.shape[1]
            layer.selector.histories_to(call.reader)
            self._provide_scratch(layer)
        if not call.reader:
            self._through(index, tokens, begin, work)
        elif self.cache.plan:
            work()
        else:  # the last layer that appends has ended the pass

            def read() -> list[Change]:
                work()
                return [layer.end_pass]

            attempt(read, layer.restore_rows, layer.end_pass)

    def append(self, index: int, k: Tensor, v: Tensor, mask: Tensor | None) -> None:
        def extend() -> None:
            for feed, real in self._real_tokens():
                row = feed.row
                self.cache.layers[index].extend(row, feed.past, k[row][:, real], v[row][:, real])

        self._through(index, k.shape[2], partial(self._begin_chunk, k.shape[2], mask), extend)

    def _through(
        self, index: int, tokens: int, begin: Callable[[], None], work: Callable[[], None]
    ) -> None:
        """Takes a pass through one layer. One that fails between layers stays open, unless it is
        `held`: the model's other layers have then gone on, and the next call must notice."""
        cache = self.cache
        if self.held and cache.plan and cache.plan.attended == cache.layers.keys():
            commit(self.completion())  # one call of the model runs its layers again
        if cache.plan and (index in cache.plan.attended or tokens != self._input.tokens):
            cache.check_idle()

        def go() -> list[Change]:
            if cache.plan is None:
                begin()
            self._input.plan.attended.add(index)
            work()
            is_last = len(self._input.plan.attended) == len(cache.layers)
            return self.completion() if is_last and not self.held else []

        attempt(go, *([self.abort] if len(cache.layers) == 1 else []))

    def completion(self) -> list[Change]:
        if self.cache.plan is None:
            return []
        moved = assignment(self.positions, length=self.positions.length + self._input.tokens)
        return [*self.cache.completion(), moved, *self._input.afterwards]

    def abort(self) -> None:
        if self.cache.plan is not None:
            positions = self.positions
            positions.move_to(positions.length)
            if self._unseen_mask and not is_capturing(self.device):
                self.cache.correction(positions.cells_at(positions.length))()
            self.cache.abort()

    def return_to(self, length: int) -> None:
        """Undoes a held pass, even one that has run its layers twice."""
        self.abort()
        if self.positions.length > length:
            commit(self.truncation(length))

    def _begin_step(self, tokens: int, mask: Tensor | None) -> None:
        cache, positions = self.cache, self.positions
        if is_capturing(self.device):
            self.begin_capture(positions.length + tokens)
        elif self.captured:
            self.synchronize()
        if not self._has_room(positions.length + tokens):
            commit(self._growth(positions.length + tokens, for_steps=True))
        plan = PassPlan([Feed(row, 0, tokens, n, 0) for row, n in enumerate(self.cells())], [])
        step = self._single if tokens == 1 else self._new_step(tokens)
        self._input = _Input(plan, tokens, step, None, [])
        self._unseen_mask |= mask is not None
        cache.open(plan)
        next(iter(cache.layers.values())).store.kernels.advance(positions, mask, step)

    def begin_capture(self, end: int) -> None:
        if not self._has_room(end):
            raise ValueError(
                "a stream cannot grow while a CUDA graph is captured; first call reserve() with "
                "the longest length that the graph will reach, and take one step"
            )
        self.captured, self.reserved = True, self.positions.capacity

    def _has_room(self, end: int) -> bool:
        return end <= self.positions.capacity and self.cache.fitted

    def _step(self, layer: Layer, call: Attention, indices: Tensor | None) -> None:
        step, kernels, queries = self._input.step, layer.store.kernels, call.out.shape[1]
        assert step is not None
        if queries < self._input.tokens:  # the model asks only about the last tokens
            if not call.reader:
                kernels.append(layer.store, step, *call.kv)
            entries = torch.cat([step.entries[:, :1], step.entries[:, -queries - 1 :]], 1)
            step, call = Step(entries), replace(call, appended=True)
        if indices is None:
            layer.step(step, call)
        else:
            layer.step(step, call, partial(kernels.mark, self.positions, indices), indices.shape[1])

    def _new_step(self, tokens: int, rows: int = 0) -> Step:
        counts = self.positions.counts
        return Step(counts.new_empty(rows or len(counts), 2 + tokens))

    def _begin_chunk(
        self, tokens: int, mask: Tensor | None, prompt_length: int | None = None
    ) -> None:
        self.catch_up()
        pasts, end = self.cells(), self.positions.length + tokens
        added = [tokens] * len(pasts) if mask is None else mask.sum(1).tolist()
        padding = [end - past - count for past, count in zip(pasts, added, strict=True)]
        # Memory for the later chunks, now: taken between activations, it fragments the heap.
        if prompt_length and not self.captured and not any(padding):
            end = max(end, prompt_length)
        *groups, limit = self._growth(end, padding)
        commit(groups)
        feeds = [Feed(row, 0, n, pasts[row], 0) for row, n in enumerate(added) if n]
        self._input = _Input(PassPlan(feeds, feeds), tokens, None, mask, [limit])
        self.cache.open(self._input.plan)
        self.positions.advance(tokens, mask)

    def _real_tokens(self) -> list[tuple[Feed, Tensor | slice]]:
        """The chunk's rows that are not all padding, and which of their tokens are real."""
        plan, tokens, _, mask, _ = self._input
        return [
            (feed, slice(None) if mask is None or feed.tokens == tokens else mask[feed.row])
            for feed in plan.feeds
        ]

    def _prefill(
        self,
        layer: Layer,
        call: Attention,
        indices: Tensor | None,
        prompt_length: int | None,
        causal: int,
    ) -> None:
        (k, v), q, tokens = call.kv, call.query.q, self._input.tokens
        start = self.positions.length - (0 if self.cache.plan else tokens)
        chunk = PromptChunk.of(layer.options, 0, start, tokens, prompt_length)
        if self._input.mask is not None:
            call.out.zero_()
        for feed, real in self._real_tokens():
            own, named = slice(feed.row, feed.row + 1), None
            asked = real if isinstance(real, slice) else real[-q.shape[2] :]
            if indices is not None:
                named = self.positions.cells_named(feed.row, indices[feed.row][:, asked].long())
            query, out = replace(call.query, q=q[own, :, asked]), call.out[own, asked]
            part = replace(call, query=query, kv=(k[own, :, real], v[own, :, real]), out=out)
            layer.prefill(chunk._replace(row=feed.row, past=feed.past), part, named, causal)
            if not isinstance(real, slice):  # then `out` is a copy
                call.out[own, asked] = out

    def reserve(self, positions: int, recapture: bool = False) -> None:
        self.catch_up()
        if recapture and self.captured:
            for view in self.views.values():
                view._renew_ticket()
            self.captured = False
        reserved = assignment(self, reserved=max(self.reserved, positions))
        attempt(lambda: [*self._growth(positions, for_steps=True), reserved])
        self.provide_scratch()

    def provide_scratch(self) -> None:
        for layer in self.cache.layers.values():
            self._provide_scratch(layer)

    def _provide_scratch(self, layer: Layer) -> None:
        """After `reserve` and a prompt, no step allocates anything that outlives it. The CUDA
        graphs of torch.compile require that even of their first, uncaptured run."""
        if layer.step_heads and self.reserved and layer.fitted and not self.captured:
            layer.selector.buffers(self._single, *layer.step_heads)

    def _growth(
        self, end: int, padding: list[int] | None = None, for_steps: bool = False
    ) -> list[Change]:
        """Room for this many positions, of which each row's `padding` need none. The last change
        tells the device."""
        positions = self.positions
        capacity = max(positions.capacity, round_up(end, GROWTH))
        if self.captured and capacity > positions.capacity:
            raise _frozen(f"it cannot grow past {positions.capacity} tokens")
        padding = padding or [positions.length - cells for cells in self.cells()]
        wanted = {row: capacity - absent for row, absent in enumerate(padding)}
        return [*self.cache.growth(wanted, capacity, for_steps), positions.limiting(capacity)]

    def _capacity_for(self, length: int) -> int:
        return min(self.positions.capacity, round_up(max(self.reserved, length), GROWTH))

    def truncation(self, length: int) -> list[Change]:
        self.catch_up()
        positions, capacity = self.positions, self._capacity_for(length)
        cells = positions.cells_at(length) if self.padded() else [length] * self.cache.rows
        changes = self.cache.truncation(dict(enumerate(cells)), capacity - length)
        self._count("rollback")
        return [*changes, partial(positions.move_to, length), positions.limiting(capacity)]

    def reordering(self, order: list[int]) -> list[Change]:
        if order == list(range(self.cache.rows)):
            return []
        if self.captured and len(order) != self.cache.rows:
            raise _frozen("its batch cannot change size")
        self.catch_up()
        positions, capacity = self.positions, self._capacity_for(self.positions.length)
        changes = self.cache.reordering(order, capacity - positions.length)
        changes.append(positions.reordering(on_device(order, self.device, torch.int64)))
        if len(order) != self.cache.rows:
            changes.append(assignment(self, _single=self._new_step(1, len(order))))
        self._count("reorder")
        return [*changes, positions.limiting(capacity)]

    def _count(self, event: str) -> None:
        for view in self.views.values():
            view._events[event] += 1

    def own_bytes(self) -> int:
        """What this adds to its layers' device memory."""
        return tensor_bytes(self._single.entries, *vars(self.positions).values())

    def check(self) -> None:
        positions = self.positions
        if self.captured:
            self.synchronize()
        length, counts = positions.length, positions.counts[:, : positions.length + 1]
        require((positions.lengths == length).all(), "the host and the device have one length")
        room = positions.counts.shape[1]
        require(length <= positions.capacity == positions.limit < room, "there is room")
        require(not counts[:, 0].any() and not (counts.diff() & ~1).any(), "counts rise by 0 or 1")
        known, cells = self.cells(), positions.cells_at(length)
        require(self._unseen_mask or known == cells, "the padding is known")
        self.cache.correction(cells)()
        for layer in self.cache.layers.values():
            ends = enumerate(count + positions.capacity - length for count in cells)
            whole = not any(layer.store.missing(*end) for end in ends)
            require(whole, "a row has groups for the whole capacity")
        self.cache.check()


def _frozen(refusal: str) -> ValueError:
    return ValueError(
        f"a CUDA graph holds this cache's addresses, so {refusal}; call "
        "reserve(tokens, recapture=True), then capture a new graph and never replay the old one"
    )
