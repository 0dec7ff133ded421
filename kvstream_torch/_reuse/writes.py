"""Prompts on their way to the folder, and how much memory they may hold meanwhile."""

import time
import warnings
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

import numpy as np

from .._base.advice import setting
from .._hf.states import state_bytes
from .background import Background
from .disk import DiskTier, is_worth_loading
from .files import Unwritten
from .index import common_length
from .prefix import Prefix
from .scope import Scope

# Once the disk is so many seconds behind, writes that wait may hold only so many bytes.
_LATE_SECONDS, _LATE_BYTES = 10.0, 2**30
_SECONDS_A_TOKEN = 1e-3  # about what reading a token again costs, and so is worth waiting


class _Write(NamedTuple):
    prefix: Prefix
    size: int  # bytes, with those that it shares
    queued: float  # by time.monotonic


class Writes:
    def __init__(self, disk: DiskTier, background: Background) -> None:
        self._disk, self._background = disk, background
        self._waiting: dict[Future[None], _Write] = {}  # the oldest first

    def add(self, new: Unwritten) -> None:
        self._shed()
        size = state_bytes(new.checkpoints)
        size += sum(sum(map(sum, each.blocks().values())) for each in new.snapshots.values())
        write = _Write(Prefix(new.scope, new.tokens, None), size, time.monotonic())
        future = self._background.queue(partial(self._disk.add, new, write.queued), self._ended)
        self._waiting[future] = write

    def trim(self) -> None:
        self._background.queue(self._disk.trim, self._ended)

    def worth_waiting_for(
        self, scope: Scope, tokens: np.ndarray, held: int
    ) -> tuple[list["Future[None]"], float]:
        """The write that would take a prompt furthest past the `held` tokens, if any, and how many
        seconds that is worth."""
        shared = {
            future: common_length(write.prefix.tokens, tokens)
            for future, write in self._waiting.items()
            if write.prefix.scope.digest == scope.digest
        }
        best = max(shared, key=shared.__getitem__, default=None)
        if best is None or not is_worth_loading(shared[best], held):
            return [], 0
        return [best], max((shared[best] - held) * _SECONDS_A_TOKEN, 1)

    def cancel(self) -> None:
        """All but the one that has begun."""
        for future in self._waiting:
            future.cancel()

    def _shed(self) -> None:
        size, dropped = sum(write.size for write in self._waiting.values()), 0
        oldest = next(iter(self._waiting.values()), None)
        if oldest and time.monotonic() - oldest.queued > _LATE_SECONDS:
            for future, write in self._waiting.items():
                if size > _LATE_BYTES and future.cancel():
                    size, dropped = size - write.size, dropped + 1
        if dropped:
            self._background.tend()
            warnings.warn(
                f"{self._disk.folder.path} is slow or locked, so {dropped} of the prompts that "
                f"wait for it are not kept there; give {setting('reuse_dir')} a faster disk",
                stacklevel=2,
            )

    def _ended(self, future: "Future[None]") -> None:
        self._waiting.pop(future, None)
        if not future.cancelled() and (error := future.exception()):
            folder = self._disk.folder.path
            warnings.warn(f"could not keep a prompt in {folder}: {error}", stacklevel=2)
