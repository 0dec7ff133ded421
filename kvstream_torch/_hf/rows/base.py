"""What the engine asks of the two homes of running sequences."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from ..._stream.snapshot import Snapshot
from ..._stream.stats import Stats
from ..states import State


class Resumption(NamedTuple):
    """The state of every layer after a sequence's first `length` tokens, apart from any row."""

    length: int = 0
    snapshots: Mapping[int, Snapshot] = {}  # of the streamed layers. They may hold more tokens
    checkpoint: Mapping[int, State] = {}  # of the sliding and recurrent ones

    def cut_snapshots(self) -> dict[int, Snapshot]:
        return {index: snapshot.cut(self.length) for index, snapshot in self.snapshots.items()}


class RowInput(NamedTuple):
    """What the model is given of one row, in one pass."""

    row: int
    tokens: Sequence[int]
    logits: int  # of how many of the last tokens
    is_step: bool  # one token, and perhaps a draft after it. Otherwise it is a chunk of a prompt


class Rows(Protocol):
    """A pass holds one chunk or any steps, and a mix of both only if the model packs. Where
    sequences take turns, it holds one input."""

    @property
    def free(self) -> int: ...

    @property
    def source(self) -> Any:
        """The cache whose selections `dump_kv_select` can record."""

    @property
    def is_traced(self) -> bool:
        """Then each step must select for one token, so that nothing is taken back."""

    @property
    def evicted(self) -> bool:
        """Whether a pool has been too small for the pages that it read."""

    @property
    def pads(self) -> bool:
        """Whether every row of a step is as wide as its longest draft."""

    def widths(self, rows: int) -> Sequence[int]:
        """The widths that a step of so many rows can have, beside 1."""

    def open(self, tokens: Sequence[int], prompt_length: int, start: Resumption, room: int) -> int:
        """Takes a row and the memory for `room` tokens, or raises and takes nothing."""

    def reopen(self, row: int, prompt_length: int, length: int) -> None:
        """Gives the row's first tokens to another prompt. Its pools stay warm."""

    def close(self, row: int) -> None: ...

    def run(self, inputs: Sequence[RowInput]) -> list[Tensor]:
        """Each input's logits, valid until the next pass. Call `keep` for each row before that.
        If it raises, each row is as it was, or no longer `holds` its tokens."""

    def keep(self, row: int, length: int) -> None:
        """Ends the row's part in a pass, and takes back the drafted tokens past this length."""

    def holds(self, row: int, length: int) -> bool:
        """Whether every layer is at this length."""

    def snapshots(self, row: int) -> dict[int, Snapshot]: ...

    def checkpoint(self, row: int) -> dict[int, State]: ...

    def capture_all(self, drafts: bool) -> None:
        """Makes the graphs that a first request would wait for. No row may be open."""

    def rest(self) -> None:
        """Gives back the memory that no row needs."""

    def stats(self) -> Stats: ...
