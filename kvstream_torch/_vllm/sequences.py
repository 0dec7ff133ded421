"""vLLM's requests in the rows of a packed cache, and its cached blocks as our sealed groups.

vLLM decides what is kept: a block is its name for a run of tokens, and it finds prefixes by their
hashes. We follow. A full block holds the groups that cover its tokens until vLLM hands it to
another request, so what we hold is bounded by the number of blocks.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from torch import Tensor

from .._stream.arena import Group, check_groups
from .._stream.commit import require
from .._stream.packed import PackedCache
from .._stream.sealing import first_cells, groups_covering, resumed, sealed_prefix
from .._stream.snapshot import Snapshot
from ..kernels.layout import FIRST, GROUP


@dataclass(eq=False)
class _Admitted:
    row: int
    blocks: list[int]
    inherited: int  # leading blocks that were a prefix hit
    scored: range  # the prompt's positions whose logits it asks for


class _BlockPages(NamedTuple):
    """Of a full block, by layer. Neighbouring blocks both hold the group that spans their border,
    since vLLM may evict one of them, or put an equal one in its place."""

    groups: dict[int, tuple[Group, ...]]
    first_cells: dict[int, Tensor]  # only in a sequence's first block


class Sequences:
    def __init__(self, cache: PackedCache, block_size: int, keeps_prefixes: bool) -> None:
        self.cache, self.block_size, self.keeps_prefixes = cache, block_size, keeps_prefixes
        self._requests: dict[str, _Admitted] = {}
        # The running request that writes a block, or what it left there.
        self._blocks: dict[int, _Admitted | _BlockPages] = {}

    def start(
        self,
        name: str,
        blocks: Sequence[int],
        cached: int,
        prompt_length: int,
        scored: range = range(0),
    ) -> None:
        """Gives a request a row, which shares the pages of its first `cached` tokens."""
        if request := self._requests.get(name):  # its input is a stream, and more has come
            request.scored = scored
            self.cache.announce(request.row, prompt_length)
            return self.extend(name, blocks[len(request.blocks) :])
        inherited = list(blocks[: cached // self.block_size])
        if cached != len(inherited) * self.block_size or not self._blocks.keys() >= set(inherited):
            raise RuntimeError(f"vLLM says that {cached} tokens are cached, and we never saw them")
        row = self.cache.admit(prompt_length, self._prefix(inherited) if cached else None)
        self._requests[name] = _Admitted(row, inherited, len(inherited), scored)
        self.extend(name, blocks[len(inherited) :])

    def extend(self, name: str, blocks: Sequence[int]) -> None:
        """vLLM has given a request these blocks, which frees what they held."""
        request = self._requests[name]
        request.blocks += blocks
        self._blocks.update(dict.fromkeys(blocks, request))

    def end(self, name: str) -> None:
        """After a finish, an abort or a preemption. Only the request's full blocks stay."""
        if (request := self._requests.pop(name, None)) is None:
            return  # it never ran
        full = self.cache.length(request.row) // self.block_size if self.keeps_prefixes else 0
        contents = self._contents(request, full)
        for block in request.blocks[request.inherited :]:
            del self._blocks[block]
        self._blocks |= contents
        self.cache.release(request.row)

    def row_at(self, name: str, length: int) -> int:
        """A request's row, less the draft tokens that were rejected."""
        row = self._requests[name].row
        self.cache.truncate(row, length)
        return row

    def causal(self, name: str, past: int, tokens: int) -> int:
        """How many of a pass's last tokens no later one may sway, since their logits are read."""
        scored, end = self._requests[name].scored, past + tokens
        first = max(past, scored.start)
        return end - first if first < min(end, scored.stop) else 1

    def held_groups(self) -> int:
        """In each layer, by rows and cached blocks together."""
        return len(self._groups(next(iter(self.cache.layers))))

    def check(self) -> None:
        """Raises AssertionError if requests, blocks and the cache disagree."""
        self.cache.check()
        running = self._requests.values()
        require(len(running) == self.cache.rows - self.cache.free_rows, "a row has one request")
        written = {block: r for r in running for block in r.blocks[r.inherited :]}
        writers = {block: r for block, r in self._blocks.items() if isinstance(r, _Admitted)}
        require(written == writers, "a block has one writer")
        for request in running:
            room = len(request.blocks) * self.block_size
            require(self.cache.length(request.row) <= room, "vLLM has counted a row's tokens")
        for index in self.cache.layers:
            check_groups(groups := self._groups(index))
            require(len(groups) == self.held_groups(), "all layers hold as many groups")

    def _groups(self, index: int) -> set[Group]:
        kept = (
            held.groups[index] for held in self._blocks.values() if isinstance(held, _BlockPages)
        )
        return set(chain(*kept, *self.cache.layers[index].store.groups))

    def _span(self, position: int) -> slice:
        """The groups that hold a part of a sequence's block."""
        start = position * self.block_size
        return slice(max(start - FIRST, 0) // GROUP, groups_covering(start + self.block_size))

    def _contents(self, request: _Admitted, full: int) -> dict[int, _BlockPages]:
        """Of the blocks that a request wrote itself, among its first `full`."""
        if full <= request.inherited:
            return {}
        row, layers = request.row, self.cache.layers.items()
        cells, wanted = self.cache.length(row), full * self.block_size
        sealed = {index: sealed_prefix(layer, row, cells, wanted) for index, layer in layers}
        return {
            request.blocks[position]: _BlockPages(
                {index: groups[self._span(position)] for index, groups in sealed.items()},
                {} if position else {index: first_cells(layer, row) for index, layer in layers},
            )
            for position in range(request.inherited, full)
        }

    def _prefix(self, blocks: list[int]) -> dict[int, Snapshot]:
        held = {block: self._blocks[block] for block in blocks}
        writers = {h: at + 1 for at, h in enumerate(held.values()) if isinstance(h, _Admitted)}
        running: dict[int, _BlockPages] = {}
        for writer, full in writers.items():
            running |= self._contents(writer, full)
        parts = [h if isinstance(h, _BlockPages) else running[block] for block, h in held.items()]
        snapshots, cells = {}, len(blocks) * self.block_size
        for index, layer in self.cache.layers.items():
            groups: list[Group] = []
            for position, part in enumerate(parts):  # the later block knows a shared group whole
                groups[self._span(position).start :] = part.groups[index]
            snapshots[index] = resumed(layer, parts[0].first_cells[index], groups, cells)
        return snapshots
