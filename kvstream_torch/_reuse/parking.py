"""A running sequence that waits on disk while others use its RAM."""

import os
import pickle
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from .._saving.layers import Piece, SequenceData
from .._stream.snapshot import Snapshot
from .background import Background, Pending, Steps, result_of
from .loading import Destination, FiledLayers, loaded
from .prefix import Checkpoint

Parts = tuple[dict[int, Snapshot], dict[int, Checkpoint] | None]  # by layer, and by length


class Parked:
    """Its file has no name, so nothing can evict or alter it, and a killed process leaves none."""

    def __init__(
        self,
        parts: Parts,
        destinations: Mapping[int, Destination],
        folder: Path | None,
        background: Background,
    ) -> None:
        self._destinations, self._background = destinations, background
        self._parts: Parts | None = parts  # until they are on disk
        self._file: BinaryIO | None = None
        self._return: Pending[Parts] | None = None
        self._place = folder or _temporary_folder()
        layers, place = {index: each.on_host() for index, each in parts[0].items()}, self._place
        background.start(lambda: _write(place, layers, parts), self._written)

    def poll(self) -> Parts | None:
        """As `Pending.poll`. The first call begins to bring the sequence back."""
        if parts := self._parts:
            self._parts = None
            return parts
        self._return = self._return or Pending(self._read)
        if parts := self._return.poll():
            self.cancel()
        return parts

    def cancel(self) -> None:
        if self._return:
            self._return.cancel()
        if self._file:
            self._background.start(self._file.close)  # the system then deletes it, which takes time
        self._parts = self._file = self._return = None

    def _written(self, future: "Future[BinaryIO]") -> None:
        if error := future.exception():
            warnings.warn(
                f"a waiting request stays in RAM, since {self._place} cannot take it: {error}; "
                "free some disk",
                stacklevel=2,
            )
            return
        self._file, is_wanted, self._parts = future.result(), self._parts is not None, None
        if not is_wanted:
            self.cancel()

    def _read(self) -> Steps[Parts]:
        file = self._file
        assert file is not None
        rest, checkpoints = yield from result_of(self._background.start(lambda: _read_rest(file)))
        layers: FiledLayers = {i: (data, _pieces(file, count)) for i, (data, count) in rest.items()}
        return (yield from loaded(layers, self._destinations, self._background)), checkpoints


def _write(folder: Path, layers: Mapping[int, SequenceData], parts: Parts) -> BinaryIO:
    """A pickle of all but the pages, and then each layer's pieces. `parts` keeps those alive."""
    file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
    try:
        rest = {i: (replace(data, pieces=()), len(data.pieces)) for i, data in layers.items()}
        pickle.dump((rest, parts[1]), file)
        for data in layers.values():
            for pages, headers in data.pieces:
                np.save(file, pages.numpy())
                np.save(file, headers.contiguous().numpy())
        file.flush()
        os.fsync(file.fileno())  # or a full disk might show only when the pages are read
    except BaseException:
        file.close()
        raise
    return file


def _read_rest(file: BinaryIO) -> Any:
    file.seek(0)
    return pickle.load(file)


def _pieces(file: BinaryIO, count: int) -> Iterator[Piece]:
    for _ in range(count):
        yield torch.from_numpy(np.load(file)), torch.from_numpy(np.load(file))


def _temporary_folder() -> Path:
    """/tmp is often in RAM."""
    on_disk = not os.environ.get("TMPDIR") and os.access("/var/tmp", os.W_OK)
    return Path("/var/tmp" if on_disk else tempfile.gettempdir())
