"""Finished prompts in a folder."""

import heapq
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import numpy as np

from .._base.advice import setting, shown_bytes
from .._saving.archive import DamagedFileError
from . import files
from .catalog import Catalog
from .files import Stored, Unwritten
from .folder import Folder
from .index import Match
from .scope import Scope

_READ_COST = 64  # loading a token takes about this many times less than reading it again
_Read = TypeVar("_Read")


@dataclass
class _Listed:
    stored: Stored
    inode: int  # changes when another process writes the prompt again
    used: int  # its modification time, when this process last looked


class DiskTier:
    """Any threads may `fetch`, while one at a time changes the folder. A fetch waits neither for
    the folder's lock nor for a write."""

    def __init__(self, folder: Folder, limit: int) -> None:
        self.folder, self.limit = folder, limit
        self.complaints: deque[str] = deque()  # for a thread that can warn the user
        self._mutex = threading.Lock()  # guards the rest
        self.catalog: Catalog[Stored] = Catalog()  # its blocks are the files' paths
        self._listed: dict[str, _Listed] = {}  # by the path of the prompt's own file
        self._sizes: dict[str, int] = {}  # of the files in use, by path
        self._damaged: dict[str, int | None] = {}  # inodes, by path
        self._strays: set[str] = set()  # no prompt names them, or none yet
        self._revision: bytes | None = None  # of the folder, when it was as these say

    def follow(self) -> None:
        """Takes note of what other processes have changed."""
        with self._mutex:
            if (revision := self.folder.revision()) != self._revision:
                self._scan()
                self._revision = revision

    def fetch(
        self, scope: Scope, tokens: np.ndarray, beyond: int, read: Callable[[Match[Stored]], _Read]
    ) -> tuple[_Read | None, int]:
        """What `read` makes of a sequence that reaches well past `beyond`, and the most tokens that
        any one shares."""
        self.follow()
        while True:
            with self._mutex:
                match = self.catalog.index.find(scope, tokens)
            if not match or not is_worth_loading(match.reach, beyond):
                return None, match.shared if match else 0
            try:
                return read(match), match.shared
            except (DamagedFileError, FileNotFoundError) as error:
                with self._mutex:
                    self._condemn(error, (match.prefix, match.holder or match.prefix))
                    self._scan()

    def add(self, new: Unwritten, queued: float) -> None:
        """`queued`, by time.monotonic, is when it began to wait for the lock."""
        stored = files.planned(self.folder.current, new)
        with self._turn(time.monotonic() - queued):
            with self._mutex:
                if stored.checkpoints is not None:
                    stored = replace(stored, checkpoints=self.catalog.index.checkpoints_for(stored))
                if same := self.catalog.index.covering(stored):
                    return self._mark_used(same)
                paths = dict(zip(stored.names, _paths(stored), strict=True))
                present = {name for name in stored.names[1:] if paths[name] in self._sizes}
                spared = {paths[name]: self._sizes[paths[name]] for name in present}
            self._write(stored, files.NewFiles(stored, new, present), spared)

    def trim(self) -> None:
        with self._turn(), self._changing(), self._mutex:
            self._evict()

    def clear(self) -> None:
        with self.folder.locked(), self._changing(), self._mutex:
            self.catalog, self._listed, self._sizes = Catalog(), {}, {}
            _delete(self.folder.listing())

    def _write(self, stored: Stored, written: files.NewFiles, spared: dict[str, int]) -> None:
        """`spared` has the sizes of those of its files that are there already."""
        more, own = sum(written.sizes().values()), _paths(stored)
        if (size := more + sum(spared.values())) > self.limit:
            return self.complaints.append(
                f"a sequence of {len(stored.tokens)} tokens takes {shown_bytes(size)}, so it is "
                f"not kept on disk; raise {setting('reuse_disk')}"
            )
        with self._changing():
            try:
                with self._mutex:  # what it continues goes afterwards, unless that room is needed
                    self._evict(more, spared, first=self.catalog.index.continued_by(stored))
                written.write()
                with self._mutex:
                    for old in self.catalog.index.continued_by(stored):
                        self._drop(old, set(own))
                    self._list(stored)
                    self._mark_used(stored)
            except BaseException:  # a full disk
                with self._mutex:
                    _delete(path for path in own if path not in self._sizes)
                raise

    @contextmanager
    def _turn(self, waited: float = 0) -> Iterator[None]:
        """Holds the lock. Nobody else is then midway through a change, so strays can go."""
        with self.folder.locked(waited):
            self.follow()
            if self._strays:
                with self._changing(), self._mutex:
                    self._scan()
                    _delete(self._strays)
                    self._strays, self._damaged = set(), {}
            yield

    @contextmanager
    def _changing(self) -> Iterator[None]:
        self._revise()
        try:
            yield
        finally:
            self._revise()

    def _revise(self) -> None:
        with self._mutex:
            self._revision = self.folder.revise()

    def _evict(
        self, room: int = 0, spared: Collection[str] = (), first: Iterable[Stored] = ()
    ) -> None:
        """Deletes sequences until `room` more bytes fit. The `spared` files stay, and count."""
        limit = self.limit - room
        for order in (iter(first), self._least_recently_used()):
            while self.catalog.bytes > limit and (stored := next(order, None)):
                limit -= self._drop(stored, spared)

    def _least_recently_used(self) -> Iterator[Stored]:
        heap = [(listed.used, path) for path, listed in self._listed.items()]
        heapq.heapify(heap)
        while heap:
            used, path = heapq.heappop(heap)
            with suppress(FileNotFoundError):  # another process may have used it since
                if (since := os.stat(path).st_mtime_ns) > used:
                    self._listed[path].used = since
                    heapq.heappush(heap, (since, path))
                    continue
            yield self._listed[path].stored

    def _drop(self, stored: Stored, spared: Collection[str]) -> int:
        """Returns the bytes of the `spared` files that it alone used."""
        freed = self._unlist(stored)
        _delete(path for path in freed if path not in spared)
        return sum(size for path, size in freed.items() if path in spared)

    def _list(self, stored: Stored) -> None:
        paths = _paths(stored)
        status = os.stat(paths[0])
        sizes = {path: self._sizes.get(path) or os.stat(path).st_size for path in paths}
        self.catalog.put(stored, {path: (size, 0) for path, size in sizes.items()})
        self._sizes |= sizes
        self._listed[paths[0]] = _Listed(stored, status.st_ino, status.st_mtime_ns)

    def _unlist(self, stored: Stored) -> dict[str, int]:
        """The files that no other sequence uses, with their sizes."""
        del self._listed[_paths(stored)[0]]
        return {path: self._sizes.pop(path) for path in self.catalog.remove(stored)}

    def _mark_used(self, stored: Stored) -> None:
        now, path = time.time_ns(), _paths(stored)[0]  # finer than the file system's clock
        os.utime(path, ns=(now, now))
        self._listed[path].used = now

    def _scan(self) -> None:
        """Lists the folder, and opens only the prompts that are new."""
        listing = self.folder.listing()
        damaged = {path for path, inode in self._damaged.items() if _inode(path) == inode}
        sound = listing.keys() - damaged
        gone = self._sizes.keys() - sound
        for path, listed in list(self._listed.items()):
            broken = gone and not gone.isdisjoint(self.catalog.blocks[listed.stored])
            if broken or listing[path].inode() != listed.inode:
                self._unlist(listed.stored)
        for path in sound - self._sizes.keys():
            if path.endswith(".prompt"):
                try:
                    stored = files.read_prompt(Path(path))
                    if sound.issuperset(_paths(stored)) and not self.catalog.index.has(stored):
                        self._list(stored)
                except (DamagedFileError, FileNotFoundError) as error:
                    self._condemn(error)
        self._strays = listing.keys() - self._sizes.keys()

    def _condemn(self, error: Exception, users: Iterable[Stored] = ()) -> None:
        """An eviction deletes a prompt's own file first. So a file that is missing has been lost,
        and not evicted, if the prompts that need it are still there."""
        if isinstance(error, DamagedFileError):
            self._damaged[str(error.path)] = _inode(error.path)
            self.complaints.append(
                f"{error.path} is damaged or half written ({error.cause}); it is deleted, and its "
                "text will be read again"
            )
        elif users and all(os.path.isfile(_paths(stored)[0]) for stored in users):
            self.complaints.append(
                f"a file is missing from {self.folder.current}; its text will be read again"
            )


def is_worth_loading(reach: int, held: int) -> bool:
    """A stored prompt is loaded from its first token, whatever RAM holds of it."""
    return (reach - held) * _READ_COST > reach


def _inode(path: str | Path) -> int | None:
    with suppress(FileNotFoundError):
        return os.stat(path).st_ino
    return None


def _paths(stored: Stored) -> list[str]:
    return [f"{stored.folder}{os.sep}{name}" for name in stored.names]


def _delete(paths: Iterable[str]) -> None:
    """Prompts go first, so that none is left that names a deleted file."""
    for path in sorted(paths, key=lambda path: not path.endswith(".prompt")):
        if not os.path.isdir(path) or os.path.islink(path):
            Path(path).unlink(missing_ok=True)
