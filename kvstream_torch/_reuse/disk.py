"""Finished prompts in a folder."""

import heapq
import os
import time
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import numpy as np

from .._saving.archive import DamagedFileError
from .._stream.snapshot import Snapshot
from . import files
from .catalog import Catalog
from .files import Stored
from .folder import Folder
from .index import Match
from .prefix import Prefix
from .scope import Scope

_READ_COST = 64  # loading a token takes about this many times less than reading it again
_Read = TypeVar("_Read")


@dataclass
class _Listed:
    stored: Stored
    inode: int  # changes when another process writes the prompt again
    used: int  # its modification time, when this process last looked


class DiskTier:
    """Files are read and changed only under the folder's lock. Trouble with them is a warning,
    since the request can do without."""

    def __init__(self, folder: Folder, limit: int) -> None:
        self.folder, self.limit = folder, limit
        self.catalog: Catalog[Stored] = Catalog()  # its blocks are the files' paths
        self._listed: dict[str, _Listed] = {}  # by the path of the prompt's own file
        self._sizes: dict[str, int] = {}  # of the files in use, by path
        self._revision: bytes | None = None  # of the folder, when it was as these say
        with self._attempt("read earlier prompts"), self._turn():
            if self.catalog.bytes > limit:
                self._revise()
                self._evict()

    def fetch(
        self, scope: Scope, tokens: np.ndarray, beyond: int, read: Callable[[Match[Stored]], _Read]
    ) -> tuple[_Read | None, int]:
        """What `read` makes of a sequence that reaches well past `beyond`, and the most tokens that
        any one shares."""
        shared = 0
        with self._attempt("read earlier prompts"), self._turn():
            while match := self.catalog.index.find(scope, tokens):
                shared = match.shared
                if (match.reach - beyond) * _READ_COST <= match.reach:
                    break
                try:
                    return read(match), shared
                except DamagedFileError as error:
                    self._revise()
                    _discard(error)
                    self._scan()
        return None, shared

    def add(self, new: Prefix, snapshots: Mapping[int, Snapshot]) -> None:
        if self.limit:
            with self._attempt("keep this prompt"), self._turn():
                self._add(new, snapshots)

    def clear(self) -> None:
        """Unlike the rest, this raises when it fails: the caller wants the text gone."""
        with self.folder.locked():
            self._forget()
            self.folder.revise()
            _delete(self.folder.listing())

    def _add(self, new: Prefix, snapshots: Mapping[int, Snapshot]) -> None:
        catalog, folder = self.catalog, self.folder.current
        stored = files.planned(folder, new, snapshots)
        if stored.checkpoints is not None:
            stored = replace(stored, checkpoints=catalog.index.checkpoints_for(stored))
        if same := catalog.index.covering(stored):
            self._mark_used(same)
            return
        paths = dict(zip(stored.names, _paths(stored), strict=True))
        present = {name for name in stored.names[1:] if paths[name] in self._sizes}
        written = files.NewFiles(stored, snapshots, new.checkpoints or {}, present)
        more, spared = sum(written.sizes().values()), {paths[name] for name in present}
        if (size := more + sum(self._sizes[path] for path in spared)) > self.limit:
            warnings.warn(
                f"a sequence of {len(new.tokens)} tokens takes {size / 2**20:.1f} MiB, more "
                "than reuse_disk, so it is not kept on disk; raise reuse_disk",
                stacklevel=2,
            )
            return
        self._revise()
        # What it continues is deleted afterwards, unless that room is needed.
        self._evict(more, spared, first=catalog.index.continued_by(stored))
        written.write()
        for old in catalog.index.continued_by(stored):
            self._drop(old, spared | {paths[stored.name]})
        self._list(stored)
        self._mark_used(stored)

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
        """Follows the folder, opening only new prompts, and deletes the files that none names."""
        listing = self.folder.listing()
        gone = self._sizes.keys() - listing.keys()
        for path, listed in list(self._listed.items()):
            broken = gone and not gone.isdisjoint(self.catalog.blocks[listed.stored])
            if broken or listing[path].inode() != listed.inode:
                self._unlist(listed.stored)
        for path in listing.keys() - self._sizes.keys():
            if path.endswith(".prompt"):
                try:
                    stored = files.read_prompt(Path(path))
                    if listing.keys() >= set(_paths(stored)):
                        self._list(stored)
                    elif gone.isdisjoint(_paths(stored)):  # or the warning has been given
                        raise DamagedFileError(Path(path), "a file that it names is missing")
                except DamagedFileError as error:
                    _discard(error)
        if unused := listing.keys() - self._sizes.keys():
            self._revise()
            _delete(unused)

    def _revise(self) -> None:
        self._revision = self.folder.revise()

    def _forget(self) -> None:
        self.catalog, self._listed, self._sizes, self._revision = Catalog(), {}, {}, None

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Holds the lock, with the catalog up to date."""
        with self.folder.locked():
            try:
                if (revision := self.folder.revision()) != self._revision:
                    self._revision = revision
                    self._scan()
                yield
            except BaseException:
                self._forget()  # a change may have stopped halfway
                raise

    @contextmanager
    def _attempt(self, purpose: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # a full disk, a lock that is never freed
            warnings.warn(f"could not {purpose} in {self.folder.path}: {error}", stacklevel=2)


def _paths(stored: Stored) -> list[str]:
    return [f"{stored.folder}{os.sep}{name}" for name in stored.names]


def _delete(paths: Iterable[str]) -> None:
    """Prompts go first, so that none is left that names a deleted file."""
    for path in sorted(paths, key=lambda path: not path.endswith(".prompt")):
        if not os.path.isdir(path) or os.path.islink(path):
            Path(path).unlink(missing_ok=True)


def _discard(error: DamagedFileError) -> None:
    warnings.warn(
        f"{error.path} is damaged or half written ({error.cause}); it is deleted, and its text "
        "will be read again",
        stacklevel=2,
    )
    _delete([str(error.path)])
