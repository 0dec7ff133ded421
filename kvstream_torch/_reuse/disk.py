"""Finished prompts in a folder, which restarts and other processes share."""

import os
import re
import time
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from filelock import FileLock

from .._base.files import StrPath, check_writable, expanded
from . import files
from .files import Stored
from .prefix import Held, Match, matches, thinned
from .scope import Scope

_SUBFOLDER = "v2"  # the format's version; a later one goes beside it
_OURS = re.compile(r"[0-9a-f]{64}\.(prompt|pages|state)|\..*\.tmp")
_PATIENCE = 120  # seconds to wait for another process
_READ_COST = 64  # a stored sequence is loaded whole, which must spare at least 1/64 of its length


class DiskTier:
    """Files are read and changed only under the folder's lock. Trouble with them is a warning,
    since the request can do without."""

    def __init__(self, folder: StrPath, limit: int) -> None:
        if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
            raise ValueError(f"reuse_dir must be the path of a folder, not {folder!r}")
        self.folder, self.limit = expanded(folder).resolve() / _SUBFOLDER, limit
        self._index: dict[str, tuple[tuple[int, int, int], Stored]] = {}  # with its signature
        self._seen: dict[str, os.stat_result] = {}  # the files when `_prompts` last looked
        try:
            with self._lock():
                check_writable(self.folder / "lock")
                self._evict(self._prompts())
        except OSError as error:
            cause = error.strerror or error
            raise ValueError(
                f"cannot use {folder} as reuse_dir: {cause}; name a folder of your own"
            ) from None

    @property
    def bytes(self) -> int:
        return sum(status.st_size for status in self._listing().values())

    def fetch(
        self, scope: Scope, tokens: np.ndarray, beyond: int, load: Callable[[Stored, int], Held]
    ) -> tuple[Match[Held] | None, int]:
        """A stored prefix that reaches past `beyond`, and the most tokens that any one shares."""
        shared = 0
        with self._attempt("read earlier prompts"), self._lock():
            found = matches(self._prompts(), scope, tokens)
            shared = max((match.shared for match in found), default=0)
            for match in sorted(found, key=lambda match: (-match.reach, len(match.prefix.tokens))):
                if (match.reach - beyond) * _READ_COST < len(match.prefix.tokens):
                    continue
                try:
                    return Match(load(match.prefix, match.reach), match.shared, match.reach), shared
                except files.BadFileError as error:
                    _discard(error)
                    match.prefix.path.unlink(missing_ok=True)
        return None, shared

    def add(self, new: Held) -> None:
        if not self.limit:
            return
        with self._attempt("keep this prompt"), self._lock():
            stored = self._prompts()
            if same := next((old for old in stored if old.covers(new)), None):
                _mark_used(same.path)
                return
            plan = files.Plan(self.folder, new, self._states_for(new, stored))
            present = self._seen
            size = sum(
                present[name].st_size if name in present else most
                for name, most in plan.sizes.items()
            )
            if size > self.limit:
                warnings.warn(
                    f"a sequence of {len(new.tokens)} tokens takes {size / 2**20:.1f} MiB, more "
                    "than reuse_disk, so it is not kept on disk; raise reuse_disk",
                    stacklevel=2,
                )
                return
            # Room is made first, and what the new sequence continues goes before anything else.
            stored.sort(key=lambda old: not new.continues(old))
            self._evict(stored, plan.sizes.keys(), size)
            _mark_used(path := plan.write())
            others = [old for old in self._prompts() if old.path == path or not new.continues(old)]
            self._evict(others)

    def clear(self) -> None:
        """Unlike the rest, this raises when it fails: the caller wants the text gone."""
        with self._lock():
            for name in self._listing():
                (self.folder / name).unlink()
        self._index = {}

    def _states_for(self, new: Held, stored: list[Stored]) -> dict[int, str | None]:
        """The checkpoints to list, each with its file if an earlier prompt has one."""
        known: dict[int, str | None] = dict.fromkeys(new.checkpoints)
        for old in stored:
            shared = old.shared(new.scope, new.tokens)
            known |= {stop: name for stop, name in old.states.items() if stop <= shared}
        return {stop: known[stop] for stop in thinned(known)}

    def _evict(self, prompts: list[Stored], spared: Collection[str] = (), room: int = 0) -> None:
        """Keeps the last of these prompts that fit beside `room` bytes for the `spared` files, and
        deletes all else, such as what a killed process left."""
        sizes = {name: file.st_size for name, file in self._seen.items() if name not in spared}
        uses = Counter(name for prompt in prompts for name in prompt.files)
        total = room + sum(sizes.get(name, 0) for name in uses)
        for prompt in prompts:
            if total <= self.limit:
                break
            uses.subtract(prompt.files)
            total -= sum(sizes.get(name, 0) for name in prompt.files if not uses[name])
        # Prompts go first, so that none is left that names a deleted file.
        for name in sorted(sizes, key=lambda name: not name.endswith(".prompt")):
            if not uses[name]:
                (self.folder / name).unlink(missing_ok=True)

    def _prompts(self) -> list[Stored]:
        """The least recently used first. Only the files that have changed are opened."""
        listing = self._seen = self._listing()
        index = {}
        for name in sorted(listing, key=lambda name: listing[name].st_mtime_ns):
            if not name.endswith(".prompt"):
                continue
            signature = (listing[name].st_ino, listing[name].st_size, listing[name].st_mtime_ns)
            try:
                known = self._index.get(name)
                fresh = known and known[0] == signature
                prompt = known[1] if known and fresh else files.read_prompt(self.folder / name)
                for missing in prompt.files - listing.keys():
                    raise files.BadFileError(prompt.path, f"{missing} is missing")
                index[name] = signature, prompt
            except files.BadFileError as error:
                _discard(error)
        self._index = index
        return [prompt for _, prompt in index.values()]

    def _listing(self) -> dict[str, os.stat_result]:
        found = {}
        with suppress(FileNotFoundError), os.scandir(self.folder) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):  # `bytes` looks without the lock
                    if _OURS.fullmatch(entry.name) and entry.is_file():
                        found[entry.name] = entry.stat()
        return found

    def _lock(self) -> FileLock:
        """Makes the folder too, since someone may have deleted it."""
        self.folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.folder.mkdir(mode=0o700, exist_ok=True)
        return FileLock(self.folder / "lock", timeout=_PATIENCE, mode=0o600)

    @contextmanager
    def _attempt(self, purpose: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # a full disk, a lock that is never freed
            warnings.warn(f"could not {purpose} in {self.folder.parent}: {error}", stacklevel=2)


def _mark_used(path: Path) -> None:
    now = time.time_ns()  # finer than the clock that the file system uses
    os.utime(path, ns=(now, now))


def _discard(error: files.BadFileError) -> None:
    warnings.warn(f"{error}; it is deleted, and its text will be read again", stacklevel=2)
    error.path.unlink(missing_ok=True)
