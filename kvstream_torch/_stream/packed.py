"""The cache of a whole model, in whose rows sequences of any length come and go."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain, groupby
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from .._base.ram import check_ram
from .._base.tensors import is_capturing, working_on
from ..kernels.buffers import Query
from ..kernels.layout import MAX_QUERIES, round_up, sealed_groups
from .arena import Arena
from .commit import Change, assignment, attempt, commit, require
from .hooks import Hook
from .latent import Expansion, call_sizes
from .layer import Attention, Layer, LayerShape
from .pass_plan import Feed, PassPlan, StepPlanner
from .scratch import Scratch
from .snapshot import Snapshot
from .stats import Stats, combined
from .store import GROWTH

__all__ = ["LayerShape", "PackedCache"]

Result = TypeVar("Result")


class _Sequence(NamedTuple):
    cells: int
    prompt_length: int
    capacity: int  # cells for which every layer has groups


class PackedCache:
    """The one owner of lengths. It makes each pass's plan, so it never asks the device for one.

    Every change is all or nothing, and costs by the row that it changes. Only `stats`, `check`,
    `trim` and select hooks wait for the device. Given `tokens`, the longest sequence, no buffer
    ever moves, so a captured pass is good for any later sequences. Otherwise buffers grow.
    """

    def __init__(
        self, shapes: Mapping[int, LayerShape], rows: int, tokens: int | None = None
    ) -> None:
        self.rows, self.tokens = rows, tokens
        self.layers: dict[int, Layer] = {}
        self.hooks: dict[int, list[Hook]] = {}
        self.events: Counter[str] = Counter()  # operations that a trace cannot express
        self.plan: PassPlan | None = None  # of the open pass
        self._sequences: list[_Sequence | None] = [None] * rows
        self._scratch = Scratch()
        self._planner = StepPlanner({shape.device for shape in shapes.values()}, rows)
        for index, shape in shapes.items():
            if shape.options.selector is None:
                raise ValueError("selector=None needs indices=, which only KVStream takes")
            with working_on(shape.device):
                self.adopt(index, Layer(shape, rows))
        if tokens:
            self._each(lambda layer: layer.widen(tokens))
            self._each(Layer.fit)

    def adopt(self, index: int, layer: Layer) -> None:
        """Takes a layer that holds the same sequences, and lets it share the others' scratch."""
        layer.selector.use_scratch(self._scratch)
        self.layers[index], self.hooks[index] = layer, []

    def without_layers(self, spare: int) -> "PackedCache":
        """A cache of the same sequences, for layers that have room for `spare` more cells."""
        self.check_idle()
        twin = PackedCache({}, self.rows, self.tokens)
        twin._sequences = [s and s._replace(capacity=s.cells + spare) for s in self._sequences]
        return twin

    @property
    def fitted(self) -> bool:
        return all(layer.fitted for layer in self.layers.values())

    @property
    def free_rows(self) -> int:
        return self._sequences.count(None)

    @property
    def replayable(self) -> bool:
        """Whether a captured pass can be replayed. It cannot while some pages are not pinned."""
        stores = (layer.store for layer in self.layers.values())
        return all(store.kernels is store.tuned for store in stores)

    @property
    def evicted(self) -> bool:
        """Whether a pool has been too small for the pages that it read. This waits."""
        return any(layer.pool.has_evicted() for layer in self.layers.values())

    def length(self, row: int) -> int:
        return self._sequence(row).cells

    def admit(self, prompt_length: int, prefix: Mapping[int, Snapshot] | None = None) -> int:
        """Starts a sequence, empty or sharing the pages of a prefix. Returns its row."""
        self.check_idle()
        if not self.free_rows:
            raise RuntimeError(f"all {self.rows} rows are in use; release one first")
        lengths = {snapshot.cells for snapshot in (prefix or {}).values()}
        if prefix and (len(lengths) > 1 or prefix.keys() != self.layers.keys()):
            raise ValueError("a prefix needs a snapshot for each layer, all of one length")
        row, cells = self._sequences.index(None), max(lengths, default=0)
        self._check_length(max(cells, prompt_length))

        def load() -> list[Change]:
            for index, snapshot in (prefix or {}).items():
                with working_on(self.layers[index].shape.device):
                    self.layers[index].load(row, snapshot)
            return [self._setting({row: _Sequence(cells, prompt_length, cells)})]

        attempt(load, *self._vacating(row, cells))
        return row

    def release(self, row: int) -> None:
        """Frees the row, and the pages that nothing else shares. It allocates nothing."""
        self.check_idle()
        commit([*self._vacating(row, self.length(row)), self._setting({row: None})])
        self.events["reset"] += 1

    def truncate(self, row: int, length: int) -> None:
        """Going back by up to 16 tokens restores every bit, and seldom launches anything."""
        if length != self.length(row):
            attempt(lambda: self.truncation({row: length}))
            self.events["rollback"] += 1

    def truncation(self, lengths: Mapping[int, int], spare: int = 0) -> list[Change]:
        """Each row keeps room for at least `spare` more cells."""
        self.check_idle()
        changes, kept, new = [], {}, {}
        for row, length in lengths.items():
            cells, prompt_length, capacity = self._sequence(row)
            if not 0 <= length <= cells:
                raise ValueError(f"cannot keep {length} of a sequence's {cells} tokens")
            if length + spare > capacity or not self._may_keep_groups(row, cells, length):
                kept[row], capacity = sealed_groups(length), length + spare
            new[row] = _Sequence(length, prompt_length, capacity)
            changes += self._each(partial(Layer.truncation, row=row, old=cells, new=length))
        if kept:
            wanted = {row: new[row].capacity for row in kept}
            changes += self._each(lambda layer: layer.store.growth(kept, wanted))
        return [*changes, self._setting(new)]

    def reordering(self, order: list[int], spare: int) -> list[Change]:
        """Makes row i a copy of row order[i], with room for `spare` more cells. All rows must be in
        use, and their number may change."""
        self.check_idle()
        cells = [self.length(row) for row in range(self.rows)]
        wanted = {row: cells[source] + spare for row, source in enumerate(order)}
        new = [self._sequence(old)._replace(capacity=wanted[row]) for row, old in enumerate(order)]
        changes = chain(*self._each(lambda layer: layer.reordering(order, cells, wanted)))
        return [*changes, assignment(self, rows=len(order), _sequences=new)]

    def announce(self, row: int, prompt_length: int) -> None:
        """Says where the prompt that a live row is about to read ends."""
        self._sequences[row] = self._sequence(row)._replace(prompt_length=prompt_length)

    def correction(self, lengths: Sequence[int]) -> Change:
        """For rows whose steps the device has planned: the cells that they turned out to hold."""
        rows = enumerate(lengths)
        return self._setting({row: self._sequence(row)._replace(cells=n) for row, n in rows})

    def reserve(self, row: int, tokens: int) -> None:
        """Takes the RAM for this many tokens in all, for every layer or for none."""
        attempt(lambda: self.growth({row: tokens}))

    def growth(
        self, wanted: Mapping[int, int], room: int = 0, for_steps: bool = False
    ) -> list[Change]:
        """Gives each row groups for so many cells, in tables of at least `room`. Steps need their
        pools too. Most passes find that there is nothing to do."""
        self.check_idle()
        self._check_length(max(wanted.values(), default=0))
        short = {
            row: min(round_up(cells, GROWTH), self.tokens or cells + GROWTH)
            for row, cells in wanted.items()
            if cells > self._sequence(row).capacity
        }
        changes = []
        if short:
            missing: Counter[Arena] = Counter()
            for store in (layer.store for layer in self.layers.values()):
                missing[store.arena] += sum(store.missing(*item) for item in short.items())
            check_ram(sum(arena.shortfall(count) for arena, count in missing.items()))
            changes = self._each(lambda layer: layer.store.addition(short))
            new = {row: self._sequence(row)._replace(capacity=n) for row, n in short.items()}
            changes.append(self._setting(new))
        if room := max([room, *short.values()]):
            self._each(lambda layer: layer.widen(room))
        if for_steps and not self.fitted:
            self._each(Layer.fit)
        return changes

    def snapshot(self, row: int) -> dict[int, Snapshot]:
        snapshots = self._each(partial(Layer.snapshot, row=row, cells=self.length(row)))
        return dict(zip(self.layers, snapshots, strict=True))

    def begin(
        self,
        feeds: Sequence[tuple[int, int]],
        pad_to: int | None = None,
        width: int = 1,
        causal: Mapping[int, int] | None = None,
    ) -> PassPlan:
        """Plans a pass of (row, tokens) in packed order, and allocates all that it needs.

        With `pad_to`, the pass is [pad_to, width] tokens. Each feed has a line of that, which ends
        in absent tokens if the feed is shorter, and idle lines follow. Their output is zero. The
        plan lies at the same addresses each time, so a CUDA graph of an earlier pass of that shape
        can replace `attend`.

        `causal` says for how many of a row's last tokens the model's output is read, where that is
        more than one. No later token then sways theirs, as it may in sparse prefill.
        """
        planned, start = [], 0
        for row, tokens in feeds:
            sequence, wanted = self._sequence(row), causal.get(row, 1) if causal else 1
            planned.append(Feed(row, start, tokens, sequence.cells, sequence.prompt_length, wanted))
            start += tokens if pad_to is None else width
        if len({feed.row for feed in planned}) < len(planned) or any(n < 1 for _, n in feeds):
            raise ValueError("a pass takes each row once, with at least one token")
        if pad_to is not None:
            longest = max((feed.tokens for feed in planned), default=1)
            if not (len(planned) <= pad_to <= self.rows and longest <= width <= MAX_QUERIES):
                raise ValueError(
                    f"pad_to is at most {self.rows} and width at most {MAX_QUERIES}, and they must "
                    "hold every feed"
                )
            start = pad_to * width
        stepped = [feed for feed in planned if feed.tokens <= MAX_QUERIES]
        chunks = [feed for feed in planned if feed.tokens > MAX_QUERIES]
        ends = {feed.row: feed.past + feed.tokens for feed in planned}
        attempt(lambda: self.growth(ends, for_steps=bool(stepped or pad_to)))
        steps = self._planner.steps(stepped, pad_to, width)
        return self.open(PassPlan(planned, chunks, start, steps, pad_to is not None))

    def open(self, plan: PassPlan) -> PassPlan:
        """Begins a pass whose rows have room for it."""
        self.check_idle()
        self.plan = plan
        return plan

    def attend(
        self,
        plan: PassPlan,
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        scale: float | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
        reader: int = 0,
        out: Tensor | None = None,
        expansion: Expansion | None = None,
    ) -> Tensor:
        """Appends k and v [tokens, kv_heads, head_dim], and attends causally with q [tokens, heads,
        head_dim]. `reader` numbers the model layers that share k and v; only the first appends.
        A latent layer's v is k[..., :latent], and is not read. The output is as wide as v, unless
        its queries come with their `expansion`. If the pass is one chunk, q may hold only the
        queries of its last tokens.
        """
        own, hooks = self.layers[layer], self.hooks[layer]
        sizes = call_sizes(own.shape.head_dim, own.shape.latent, expansion)
        out = q.new_empty(*q.shape[:-1], sizes[1]) if out is None else out
        self._check_call(plan, own.shape, sizes, q, (k, v), out)
        if hooks and is_capturing(q.device):
            raise ValueError("a CUDA graph cannot call select hooks; run eagerly to dump a trace")
        softmax = sizes[0] ** -0.5 if scale is None else scale, softcap or 0.0, sinks
        v, rest = k if own.shape.latent else v, (reader, hooks, False, expansion)
        with working_on(q.device):
            for packed in plan.steps[q.device]:
                *inputs, result = map(packed.gather, (q, k, v, out))
                queries, keys, values = (part.transpose(1, 2) for part in inputs)
                call = Attention(Query(queries, *softmax), (keys, values), result, *rest)
                own.step(packed.step, call)
                packed.scatter(result, out)
            for feed in plan.chunks:
                span = slice(feed.start, feed.start + feed.tokens)
                queries, keys, values = (part[None, span].transpose(1, 2) for part in (q, k, v))
                call = Attention(Query(queries, *softmax), (keys, values), out[None, span], *rest)
                own.prefill(feed.chunk(own.options), call, causal=feed.causal)
            if len(out) > plan.tokens:
                out[plan.tokens :] = 0
        plan.attended.add(layer)
        return out

    def commit(self, plan: PassPlan) -> None:
        """Ends a pass, and only now moves the lengths."""
        self._check_open(plan)
        attempt(self.completion, self.abort)

    def completion(self) -> list[Change]:
        plan = self.plan
        assert plan is not None
        if plan.feeds and not plan.replayable and (missed := self.layers.keys() - plan.attended):
            raise RuntimeError(f"the pass did not go through layers {sorted(missed)}")
        new = {}
        for feed in plan.feeds:
            cells, prompt_length, capacity = self._sequence(feed.row)
            new[feed.row] = _Sequence(cells + feed.tokens, prompt_length, capacity)
        return [self._setting(new), partial(self._close, plan)]

    def abort(self, plan: PassPlan | None = None) -> None:
        """Puts the rows of the open pass, if there is one, back as they were."""
        if (plan := self.plan) is None:
            return
        changes: list[Change] = [layer.restore_rows for layer in self.layers.values()]
        for feed in set(plan.feeds) - set(plan.chunks):
            past, layers = self.length(feed.row), self.layers.values()
            changes += [layer.truncation(feed.row, past + feed.tokens, past) for layer in layers]
        commit([*changes, partial(self._close, plan)])

    def _close(self, plan: PassPlan) -> None:
        for layer in self.layers.values() if plan.chunks else ():
            layer.end_pass()
        self.plan = None

    @contextmanager
    def passing(
        self,
        feeds: Sequence[tuple[int, int]],
        pad_to: int | None = None,
        width: int = 1,
        causal: Mapping[int, int] | None = None,
    ) -> Iterator[PassPlan]:
        self.check_idle()
        try:
            yield (plan := self.begin(feeds, pad_to, width, causal))
            self.commit(plan)
        except BaseException:
            self.abort()
            raise

    def stats(self) -> Stats:
        return combined(layer.stats() for layer in self.layers.values())

    @torch.inference_mode()
    def zero_counters(self) -> None:
        """`stats` then counts from here."""
        for layer in self.layers.values():
            for counters in (layer.pool.counters, layer.selector.coverage, layer.prefill_tally):
                counters.zero_()

    def trim(self) -> None:
        """Returns the RAM of free groups to the system, and, if buffers may move and no row is in
        use, the pools. It may wait for the device."""
        if self.tokens is None and self.free_rows == self.rows:
            self.check_idle()
            attempt(lambda: chain(*self._each(Layer.shrinking)))
        for arena in {layer.store.arena for layer in self.layers.values()}:
            arena.trim()

    def check(self) -> None:
        """Raises AssertionError if the parts of the cache disagree."""
        require(self.plan is None, "no pass is open")
        cells = [sequence.cells if sequence else 0 for sequence in self._sequences]
        self._each(lambda layer: layer.check(cells))
        for layer in self.layers.values():
            for row, sequence in enumerate(self._sequences):
                if sequence:
                    require(not layer.store.missing(row, sequence.capacity), "capacity has groups")
                else:
                    require(not layer.store.groups[row], "a free row holds no group")

    def _sequence(self, row: int) -> _Sequence:
        if not 0 <= row < self.rows or (sequence := self._sequences[row]) is None:
            raise ValueError(f"row {row} holds no sequence")
        return sequence

    def _each(self, work: Callable[[Layer], Result]) -> list[Result]:
        results: list[Result] = []
        for device, layers in groupby(self.layers.values(), lambda layer: layer.shape.device):
            with working_on(device):
                results += map(work, layers)
        return results

    def _setting(self, sequences: Mapping[int, _Sequence | None]) -> Change:
        def move() -> None:
            for row, sequence in sequences.items():
                self._sequences[row] = sequence

        return move

    def _vacating(self, row: int, cells: int) -> list[Change]:
        return [partial(layer.vacate, row, cells) for layer in self.layers.values()]

    def _may_keep_groups(self, row: int, old: int, new: int) -> bool:
        """A group that a rejected draft has sealed can be sealed again, unless others hold it."""
        if sealed_groups(new) == sealed_groups(old):
            return True
        shared = (layer.store.shared[row] for layer in self.layers.values())
        return old - new <= MAX_QUERIES and max(shared, default=0) <= sealed_groups(new)

    def check_idle(self) -> None:
        if self.plan is not None:
            raise RuntimeError(
                "the cache is in the middle of a pass: neither a select hook nor a second thread "
                "may change it. If a compiled pass stopped between layers, reset() the cache"
            )

    def _check_length(self, cells: int) -> None:
        if self.tokens and cells > self.tokens:
            raise ValueError(f"a sequence of {cells} tokens is past this cache's {self.tokens}")

    def _check_open(self, plan: PassPlan) -> None:
        if plan is not self.plan:
            raise RuntimeError("this pass has ended; begin another")

    def _check_call(
        self,
        plan: PassPlan,
        shape: LayerShape,
        sizes: tuple[int, int],
        q: Tensor,
        kv: tuple[Tensor, Tensor],
        out: Tensor,
    ) -> None:
        """Kernels trust their addresses, so a wrong shape must stop here."""
        self._check_open(plan)
        heads, size = shape.kv_heads, shape.head_dim
        fits = q.dim() == 3 and q.shape[2] == sizes[0] and not q.shape[1] % heads
        tokens, is_one_chunk = len(kv[0]), len(plan.feeds) == len(plan.chunks) == 1
        fits &= len(q) == tokens or (is_one_chunk and 0 < len(q) < tokens == plan.tokens)
        fits &= kv[0].shape == (tokens, heads, size) and tokens >= plan.tokens
        fits &= kv[1].shape == (tokens, heads, shape.latent or size)
        fits &= out.shape == (*q.shape[:2], sizes[1]) and out.is_contiguous()
        if not fits or any((t.dtype, t.device) != shape[3:5] for t in (q, *kv, out)):
            given = ", ".join(f"{t.dtype} {list(t.shape)} on {t.device}" for t in (q, *kv, out))
            raise ValueError(
                f"q, k, v and a contiguous out must be {shape.dtype} on {shape.device}, with at "
                f"least {plan.tokens} tokens, {heads} KV heads and size {size}; they are {given}"
            )
