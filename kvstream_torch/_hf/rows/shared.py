"""Sequences that share passes: one PackedCache, and a place for each in the other layers."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from ..._base.tensors import on_device
from ..._stream.packed import PackedCache
from ..._stream.snapshot import Snapshot
from ..._stream.stats import Stats
from ...kernels.layout import MAX_QUERIES
from ..graphs import Graphs
from ..states import State, copied
from .anatomy import Anatomy
from .base import Resumption, RowInput
from .call import RowCall
from .slab import DRAFT_TOKENS

_WIDTHS = (4, 8, 16)
STEP_TOKENS = 32  # in a step with drafts. Up to here, reading the weights sets a pass's time


class SharedRows:
    """The rows of a step must lie side by side in the sliding and recurrent layers. So a row's
    *place* there changes when the step's members do, and its number in the PackedCache never."""

    def __init__(self, anatomy: Anatomy, count: int, longest: int | None, graphs: Graphs) -> None:
        """Graphs need `longest`, the most tokens in a sequence."""
        self._anatomy, self._graphs, self._device = anatomy, graphs, anatomy.device
        with torch.inference_mode():
            self._layers = anatomy.layers(count, longest)
        packed, options = self._layers.packed, anatomy.options
        shapes = {x.index: x.shape._replace(options=options) for x in packed if x.shape}
        self.source = PackedCache(shapes, count, longest if graphs.are_on else None)
        self._placed = [t for layer in self._layers.stateful.values() for t in layer.tensors()]
        self._order = list(range(count))  # the row in each place
        self._spoiled: set[int] = set()  # rows whose state is between two tokens
        self._drafted: dict[int, tuple[int, int]] = {}  # a row's length before its draft; its width

    @property
    def free(self) -> int:
        return self.source.free_rows

    @property
    def is_traced(self) -> bool:
        return any(self.source.hooks.values())

    @property
    def evicted(self) -> bool:
        return self.source.evicted

    @property
    def pads(self) -> bool:
        return self._graphs.are_on or not self._anatomy.packs

    def widths(self, rows: int) -> Sequence[int]:
        if self._anatomy.why_no_drafts:
            return ()
        if self._layers.slabs:
            return [width for width in _WIDTHS if rows * width <= DRAFT_TOKENS]
        if self.pads:
            return [width for width in _WIDTHS if self._lines(rows) * width <= STEP_TOKENS]
        return [width for width in _WIDTHS if rows + width <= STEP_TOKENS]

    def open(self, tokens: Sequence[int], prompt_length: int, start: Resumption, room: int) -> int:
        row = self.source.admit(prompt_length, start.cut_snapshots())
        try:
            self.source.reserve(row, room)
            if start.length and not start.snapshots:  # no layer is streamed
                with self.source.passing([(row, start.length)]):
                    pass
            place = self._order.index(row)
            for tensor in self._placed:
                tensor[place].zero_()
            for index, state in start.checkpoint.items():
                self._layers.stateful[index].load(place, start.length, state)
        except BaseException:
            self.source.release(row)
            raise
        self._spoiled.discard(row)
        return row

    def reopen(self, row: int, prompt_length: int, length: int) -> None:
        self.source.truncate(row, length)
        self.source.announce(row, prompt_length)

    def close(self, row: int) -> None:
        self.source.release(row)

    def run(self, inputs: Sequence[RowInput]) -> list[Tensor]:
        self._drafted = {}
        if self.pads and all(each.is_step for each in inputs):
            return self._step(inputs)
        return self._read(inputs)

    def keep(self, row: int, length: int) -> None:
        if drafted := self._drafted.pop(row, None):
            place, (past, width) = self._order.index(row), drafted
            copies = [
                x for s in self._layers.slabs for x in s.accepted(place, width, length - past)
            ]
            targets, sources = zip(*copies, strict=True)
            torch._foreach_copy_(targets, sources)
        self.source.truncate(row, length)
        self._spoiled.discard(row)

    def holds(self, row: int, length: int) -> bool:
        return row not in self._spoiled and self.source.length(row) == length

    def snapshots(self, row: int) -> dict[int, Snapshot]:
        return self.source.snapshot(row)

    def checkpoint(self, row: int) -> dict[int, State]:
        place, length, cpu = self._order.index(row), self.source.length(row), torch.device("cpu")
        layers = self._layers.stateful.items()
        return {index: copied(layer.state(place, length), cpu) for index, layer in layers}

    def capture_all(self, drafts: bool) -> None:
        """The largest first, whose memory the rest share."""
        for lines in sorted({self._lines(n + 1) for n in range(self.source.rows)}, reverse=True):
            for width in sorted([1, *(self.widths(lines) if drafts else ())], reverse=True):
                if self._graphs.are_on and (lines, width) not in self._graphs:
                    self._run_lines([], lines, width)

    def rest(self) -> None:
        self.source.trim()

    def stats(self) -> Stats:
        return self.source.stats()

    def _read(self, inputs: Sequence[RowInput]) -> list[Tensor]:
        """All the tokens in one line: one row's chunk, or anything if the model packs."""
        cache, first = self.source, inputs[0].row
        ids = [token for each in inputs for token in each.tokens]
        starts = [cache.length(each.row) for each in inputs]
        pairs = zip(inputs, starts, strict=True)
        positions = [start + at for each, start in pairs for at in range(len(each.tokens))]
        ends = zip(inputs, accumulate(len(each.tokens) for each in inputs), strict=True)
        wanted = [at for each, end in ends for at in range(end - each.logits, end)] or [0]
        sent = on_device(ids + positions + wanted, self._device, torch.int64)
        line, own_positions, picked = sent.split([len(ids), len(ids), len(wanted)])

        place, past = self._order.index(first), None if self._anatomy.packs else starts[0]
        causal = {each.row: each.logits for each in inputs if each.logits > 1}
        with cache.passing([(x.row, len(x.tokens)) for x in inputs], causal=causal) as plan:
            call = RowCall(own_positions[None], slice(place, place + 1), past, (cache, plan))
            # Given a count, Gemma 4 runs its later layers on those tokens alone.
            is_chunk = len(inputs) == 1 and len(ids) > MAX_QUERIES
            logits = self._layers.logits(line[None], call, len(wanted) if is_chunk else picked)
            if self._layers.stateful:
                self._spoiled.add(first)
            for layer in self._layers.stateful.values():
                layer.commit()
        counts = [each.logits for each in inputs]
        return list(logits[: sum(counts)].split(counts))

    def _step(self, inputs: Sequence[RowInput]) -> list[Tensor]:
        """A line of the batch for each row."""
        longest = max(len(each.tokens) for each in inputs)
        width = min(width for width in (1, *_WIDTHS) if width >= longest)
        self._gather({each.row for each in inputs})
        placed = sorted(inputs, key=lambda each: self._order.index(each.row))
        logits = self._run_lines(placed, self._lines(len(inputs)), width)
        firsts = {each.row: line * width for line, each in enumerate(placed)}
        return [logits[firsts[x.row] : firsts[x.row] + x.logits] for x in inputs]

    def _run_lines(self, inputs: Sequence[RowInput], lines: int, width: int) -> Tensor:
        cache, layers, idle = self.source, self._layers, lines - len(inputs)
        starts = [cache.length(each.row) for each in inputs]
        ids = [[*each.tokens, *[0] * (width - len(each.tokens))] for each in inputs]
        # Absent tokens go on counting, or they would take a real token's slot in a ring.
        # Elsewhere they do not, since a table of learned positions has an end.
        ends = [width if self._placed else len(each.tokens) for each in inputs]
        pairs = zip(starts + [0] * idle, ends + [1] * idle, strict=True)
        positions = [[start + min(at, end - 1) for at in range(width)] for start, end in pairs]
        sent = on_device([ids + [[0] * width] * idle, positions], self._device, torch.int64)
        if width > 1 and layers.slabs:
            layers.allocate_records()
            self._drafted = {x.row: (n, width) for x, n in zip(inputs, starts, strict=True)}
        with cache.passing([(x.row, len(x.tokens)) for x in inputs], lines, width) as plan:
            if not cache.replayable:
                self._graphs.give_up("RAM could not be pinned")
            if self.is_traced:
                self._graphs.give_up("a trace is being dumped")
            if layers.slabs:
                self._spoiled.update(each.row for each in inputs)
            call = RowCall(sent[1], slice(0, lines), None, (cache, plan))
            return self._graphs.run((lines, width), partial(self._call, call), sent)

    def _call(self, call: RowCall, sent: Tensor) -> Tensor:
        return self._layers.logits(sent[0], call._replace(positions=sent[1]))

    def _lines(self, rows: int) -> int:
        """Idle lines let a few graphs serve any number of rows, but would run over the places of
        rows that are not in the step."""
        if self._placed or not self._graphs.are_on:
            return rows
        return min(1 << (rows - 1).bit_length(), self.source.rows)

    def _gather(self, rows: set[int]) -> None:
        """Brings these rows to the first places. Most steps find them there."""
        order = self._order
        holes = [place for place in range(len(rows)) if order[place] not in rows]
        strays = [place for place in range(len(rows), len(order)) if order[place] in rows]
        for hole, stray in zip(holes, strays, strict=True):
            moving = {order[hole], order[stray]} - self._spoiled if self._placed else set()
            self._spoiled |= moving
            for tensor in self._placed:
                held = tensor[hole].clone()
                tensor[hole], tensor[stray] = tensor[stray], held
            order[hole], order[stray] = order[stray], order[hole]
            self._spoiled -= moving
