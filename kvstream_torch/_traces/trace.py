"""Reading traces: int32 pool, int32 k, k int32 pages and k float32 weights to a record."""

import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._base.files import StrPath
from ..kernels.cpu.compile import kernel
from ..kernels.cpu.vector_math import Array
from .sidecar import Sidecar, read_sidecar

MAX_K = 2**24
_SOUND, _TRUNCATED, _BAD_K, _BAD_POOL, _BAD_PAGE, _BAD_WEIGHT = range(6)
_FAULTS = {
    _TRUNCATED: "is truncated; if its writer was killed, --allow-truncated replays those before",
    _BAD_K: f"has k out of range (1 to {MAX_K}); the file is damaged, or is not a trace",
    _BAD_POOL: "has a negative layer id; the file is damaged, or is not a trace",
    _BAD_PAGE: "has a negative block id; the file is damaged, or is not a trace",
    _BAD_WEIGHT: "has a negative or non-finite weight; the file is damaged, or is not a trace",
}


class Record(NamedTuple):
    pool: int  # the record's `layer` field
    pages: NDArray[np.int32]  # ascending and distinct
    weights: NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class Trace:
    """A sequence of calls. `len`, indexing and iteration give them in the file's order."""

    _words: NDArray[np.int32]  # the file
    _starts: NDArray[np.int64]  # where each record begins, in words
    _sidecar: Sidecar | None = None

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> Record:
        pool, k = self._words[self._starts[index] :][:2].tolist()
        body = self._words[self._starts[index] + 2 :][: 2 * k].copy()
        return Record(pool, body[:k], body[k:].view(np.float32))

    def __iter__(self) -> Iterator[Record]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        return f"Trace({len(self)} calls)"


def read_trace(path: StrPath, *, allow_truncated: bool = False) -> Trace:
    """Reads a trace and its sidecar. A bad record raises a ValueError with its byte offset."""
    path = Path(os.path.expanduser(path))
    if not path.exists() or path.is_dir():
        raise FileNotFoundError(f"there is no trace file at {path}; make one with --dump-kv-select")
    # Mapped, so that a large file which is no trace fails before it has been read.
    mapped = path.is_file() and path.stat().st_size
    data = (
        np.asarray(np.memmap(path, mode="r"))
        if mapped
        else np.frombuffer(path.read_bytes(), np.uint8)
    )
    sidecar, size = read_sidecar(path), len(data)
    if not size and not sidecar:
        raise ValueError(f"{path} is empty at byte offset 0, and has no sidecar; dump it again")
    fault, end, count = _validate(data[: size - size % 4].view("<i4"))
    fault = fault or (_TRUNCATED if size % 4 else _SOUND)
    if fault and not count and path.suffix.lower() == ".json":
        raise ValueError(f"{path} is a sidecar; name the trace beside it, {path.with_suffix('')}")
    if fault and not (fault == _TRUNCATED and allow_truncated and (count or sidecar)):
        raise ValueError(f"{path}: the record at byte offset {4 * end} {_FAULTS[fault]}")
    if fault:
        warnings.warn(f"dropped a truncated record at byte offset {4 * end}", stacklevel=2)
    if mapped:
        del data
        words = np.fromfile(path, "<i4", end)
        if _validate(_read_only(words)) != (_SOUND, end, count):
            raise ValueError(f"{path} changed while it was read; try again when its writer is done")
    else:
        words = data[: 4 * end].view("<i4").copy()
    starts = np.empty(count, np.int64)
    if tidied := _index(words, starts):
        warnings.warn(
            f"sorted and merged the ids of {tidied} unsorted or repeating records", stacklevel=2
        )
    return Trace(words, starts, sidecar)


def _read_only(words: Array) -> Array:
    view = words.view()
    view.flags.writeable = False
    return view


@kernel
def _validate(words: Array) -> tuple[int, int, int]:
    """The first fault, the word at which its record begins, and the records before it."""
    at, count, weights = 0, 0, words.view(np.float32)
    while at < len(words):
        if words[at] < 0:
            return _BAD_POOL, at, count
        if at + 1 == len(words):
            return _TRUNCATED, at, count
        k = np.int64(words[at + 1])
        if not 1 <= k <= MAX_K:
            return _BAD_K, at, count
        if at + 2 + 2 * k > len(words):
            return _TRUNCATED, at, count
        for index in range(at + 2, at + 2 + k):
            if words[index] < 0:
                return _BAD_PAGE, at, count
            if not 0 <= weights[index + k] < np.inf:
                return _BAD_WEIGHT, at, count
        at, count = at + 2 + 2 * k, count + 1
    return _SOUND, at, count


def _index(words: Array, starts: Array) -> int:
    """Fills `starts`, and tidies records in place. Returns how many needed it."""
    untidy = np.flatnonzero(_find_records(words, starts))
    for record in untidy:
        at, k = starts[record] + 2, int(words[starts[record] + 1])
        pages, places = np.unique(words[at : at + k], return_inverse=True)
        weights = np.bincount(places, words[at + k : at + 2 * k].view(np.float32))
        weights = weights.clip(max=np.finfo(np.float32).max).astype(np.float32)
        merged = np.concatenate([[len(pages)], pages, weights.view(np.int32)])
        words[at - 1 : at + 2 * len(pages)] = merged
    return len(untidy)


@kernel
def _find_records(words: Array, starts: Array) -> Array:
    at, untidy = 0, np.zeros(len(starts), np.bool_)
    for record in range(len(starts)):
        starts[record], k = at, np.int64(words[at + 1])
        for index in range(at + 3, at + 2 + k):
            if words[index] <= words[index - 1]:
                untidy[record] = True
        at += 2 + 2 * k
    return untidy
