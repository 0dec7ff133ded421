"""The cache of a whole model, in whose rows sequences of any length come and go."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from .._base.ram import check_ram
from .._base.tensors import is_capturing, on_device, working_on
from ..kernels.buffers import Query, Step
from ..kernels.layout import MAX_QUERIES, round_up, sealed_groups
from .arena import Arena
from .hooks import Hook
from .journal import Journal, require
from .latent import Expansion, call_sizes
from .layer import Attention, Layer, LayerShape
from .pass_plan import Feed, PackedStep, PassPlan
from .snapshot import Snapshot
from .stats import Stats, combined
from .store import GROWTH

__all__ = ["LayerShape", "PackedCache"]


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
        self.hooks: dict[int, list[Hook]] = {index: [] for index in shapes}
        self.events: Counter[str] = Counter()  # operations that a trace cannot express
        self._journal = Journal()
        self._plan: PassPlan | None = None  # of the open pass
        self._sequences: list[_Sequence | None] = [None] * rows
        self.layers: dict[int, Layer] = {}
        self._devices = {shape.device for shape in shapes.values()}
        self._known_steps: dict[tuple[torch.device, int, int], Step] = {}  # by entries and width
        for index, shape in shapes.items():
            if shape.options.selector is None:
                raise ValueError("selector=None needs indices=, which only KVStream takes")
            with working_on(shape.device):
                self.layers[index] = Layer(shape, rows, self._journal)
        if tokens:
            self._journal.run(self._each, lambda layer: (layer.widen(tokens), layer.fit()))

    @property
    def free_rows(self) -> int:
        return self._sequences.count(None)

    def length(self, row: int) -> int:
        return self._sequence(row).cells

    def admit(self, prompt_length: int, prefix: Mapping[int, Snapshot] | None = None) -> int:
        """Starts a sequence, empty or sharing the pages of a prefix. Returns its row."""
        if not self.free_rows:
            raise RuntimeError(f"all {self.rows} rows are in use; release one first")
        lengths = {snapshot.cells for snapshot in (prefix or {}).values()}
        if prefix and (len(lengths) > 1 or prefix.keys() != self.layers.keys()):
            raise ValueError("a prefix needs a snapshot for each layer, all of one length")
        row, cells = self._sequences.index(None), max(lengths, default=0)
        self._check_length(max(cells, prompt_length))

        def start() -> None:
            for index, snapshot in (prefix or {}).items():
                with working_on(self.layers[index].shape.device):
                    self.layers[index].load(row, snapshot)
            self._journal.put(self._sequences, row, _Sequence(cells, prompt_length, cells))

        self._journal.run(start)
        return row

    def release(self, row: int) -> None:
        """Frees the row, and the pages that nothing else shares."""
        cells = self.length(row)
        self._change(row, None, lambda layer: layer.vacate(row, cells))
        self.events["reset"] += 1

    def truncate(self, row: int, length: int) -> None:
        """Going back by up to 16 tokens restores every bit."""
        old = self._sequence(row)
        if not 0 <= length <= old.cells:
            raise ValueError(f"cannot keep {length} of a sequence's {old.cells} tokens")
        if length < old.cells:
            unseals = sealed_groups(length) < sealed_groups(old.cells)
            new = old._replace(cells=length, capacity=length if unseals else old.capacity)
            self._change(row, new, lambda layer: layer.truncate(row, old.cells, length))
            self.events["rollback"] += 1

    def announce(self, row: int, prompt_length: int) -> None:
        """Says where the prompt that a live row is about to read ends."""
        self._sequences[row] = self._sequence(row)._replace(prompt_length=prompt_length)

    def reserve(self, row: int, tokens: int) -> None:
        """Takes the RAM for this many tokens in all, for every layer or for none."""
        self._journal.run(self._provide, {row: tokens})

    def snapshot(self, row: int) -> dict[int, Snapshot]:
        snapshots, cells = {}, self.length(row)
        for index, layer in self.layers.items():
            with working_on(layer.shape.device):
                snapshots[index] = layer.snapshot(row, cells)
        return snapshots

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
        chunks = [feed for feed in planned if feed.tokens > MAX_QUERIES]
        if pad_to is not None:
            longest = max((feed.tokens for feed in planned), default=1)
            if not (len(planned) <= pad_to <= self.rows and longest <= width <= MAX_QUERIES):
                raise ValueError(
                    f"pad_to is at most {self.rows} and width at most {MAX_QUERIES}, and they must "
                    "hold every feed"
                )
            start = pad_to * width
        stepped = [feed for feed in planned if feed.tokens <= MAX_QUERIES]
        ends = {feed.row: feed.past + feed.tokens for feed in planned}
        self._journal.run(self._provide, ends, bool(stepped or pad_to))
        steps = {device: self._steps(device, stepped, pad_to, width) for device in self._devices}
        self._plan = plan = PassPlan(planned, start, steps, chunks, pad_to is not None)
        self._journal.on_failure(self._retract, stepped)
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
        its queries come with their `expansion`.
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
        if plan.feeds and not plan.replayable and (missed := self.layers.keys() - plan.attended):
            self.abort()
            raise RuntimeError(f"the pass did not go through layers {sorted(missed)}")
        for row, _, tokens, past, *_ in plan.feeds:
            self._journal.put(
                self._sequences, row, self._sequence(row)._replace(cells=past + tokens)
            )
        self._journal.undos.clear()
        self._plan = None

    def abort(self, plan: PassPlan | None = None) -> None:
        """Puts the rows of the open pass, if there is one, back as they were."""
        self._journal.undo()
        self._plan = None

    @contextmanager
    def passing(
        self,
        feeds: Sequence[tuple[int, int]],
        pad_to: int | None = None,
        width: int = 1,
        causal: Mapping[int, int] | None = None,
    ) -> Iterator[PassPlan]:
        if self._plan:
            raise RuntimeError("another pass is open; commit or abort it first")
        try:
            yield (plan := self.begin(feeds, pad_to, width, causal))
            self.commit(plan)
        except BaseException:
            self.abort()
            raise

    def stats(self) -> Stats:
        return combined(layer.stats() for layer in self.layers.values())

    def trim(self) -> None:
        """Returns idle pinned RAM to the system, and, if buffers may move and no row is in use,
        the pools. Call it when there is nothing to do, since it may wait for the device."""
        if self.tokens is None and self.free_rows == self.rows:
            self._journal.run(self._each, Layer.shrink)
        for layer in self.layers.values():
            layer.store.arena.trim()

    def check(self) -> None:
        """Raises AssertionError if the parts of the cache disagree."""
        require(not self._journal.undos, "no operation is half done")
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

    def _each(self, change: Callable[[Layer], object]) -> None:
        for layer in self.layers.values():
            with working_on(layer.shape.device):
                change(layer)

    def _change(self, row: int, new: _Sequence | None, each: Callable[[Layer], None]) -> None:
        def change() -> None:
            self._each(each)
            self._journal.put(self._sequences, row, new)

        self._journal.run(change)

    def _provide(self, wanted: Mapping[int, int], for_steps: bool = False) -> None:
        """Gives each row room for so many cells. Most passes find that there is nothing to do."""
        self._check_length(max(wanted.values(), default=0))
        short = {
            row: min(round_up(cells, GROWTH), self.tokens or cells + GROWTH)
            for row, cells in wanted.items()
            if cells > self._sequence(row).capacity
        }
        if short:
            missing: Counter[Arena] = Counter()
            for store in (layer.store for layer in self.layers.values()):
                missing[store.arena] += sum(store.missing(*item) for item in short.items())
            check_ram(sum(arena.shortfall(count) for arena, count in missing.items()))
            self._each(lambda layer: layer.widen(max(short.values())))
            self._each(lambda layer: layer.store.provide(short))
            for row, cells in short.items():
                self._journal.put(
                    self._sequences, row, self._sequence(row)._replace(capacity=cells)
                )
        if for_steps and not all(layer.fitted for layer in self.layers.values()):
            self._each(Layer.fit)

    @torch.inference_mode()
    def _steps(
        self, device: torch.device, feeds: list[Feed], pad_to: int | None, width: int
    ) -> list[PackedStep]:
        """Drafts take a step of their own, or one of them would widen every row's scratch."""
        if pad_to:
            return [PackedStep(feeds, self._step(device, feeds, pad_to, width), padded=True)]
        kinds = [f for f in feeds if f.tokens == 1], [f for f in feeds if f.tokens > 1]
        return [
            PackedStep(alike, self._step(device, alike, len(alike), max(f.tokens for f in alike)))
            for alike in kinds
            if alike
        ]

    def _step(self, device: torch.device, feeds: list[Feed], count: int, width: int) -> Step:
        """Steps of one width are the beginning of one tensor, which never moves."""
        known = self._known_steps
        if (device, self.rows, width) not in known:
            entries = torch.zeros(self.rows, 2 + width, dtype=torch.int32, device=device)
            known[device, self.rows, width] = Step(entries)
        if (step := known.get((device, count, width))) is None:
            step = known[device, count, width] = Step(
                known[device, self.rows, width].entries[:count]
            )
        lines = [feed.entry(width) for feed in feeds] + [[0] * (2 + width)] * (count - len(feeds))
        step.entries.copy_(on_device(lines, device, torch.int32))
        return step

    def _retract(self, feeds: list[Feed]) -> None:
        for feed in feeds:
            for layer in self.layers.values():
                layer.retract(feed.row, feed.past, feed.tokens)

    def _check_length(self, cells: int) -> None:
        if self.tokens and cells > self.tokens:
            raise ValueError(f"a sequence of {cells} tokens is past this cache's {self.tokens}")

    def _check_open(self, plan: PassPlan) -> None:
        if plan is not self._plan:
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
        fits &= kv[0].shape == (len(q), heads, size) and len(q) >= plan.tokens
        fits &= kv[1].shape == (len(q), heads, shape.latent or size)
        fits &= out.shape == (*q.shape[:2], sizes[1]) and out.is_contiguous()
        if not fits or any((t.dtype, t.device) != shape[3:5] for t in (q, *kv, out)):
            given = ", ".join(f"{t.dtype} {list(t.shape)} on {t.device}" for t in (q, *kv, out))
            raise ValueError(
                f"q, k, v and a contiguous out must be {shape.dtype} on {shape.device}, with at "
                f"least {plan.tokens} tokens, {heads} KV heads and size {size}; they are {given}"
            )
