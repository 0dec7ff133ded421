"""A reuse folder's lock and listing. Restarts and other processes share it."""

import os
import re
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from .._base.files import StrPath, check_writable, expanded
from .files import NAME

_DRAFT = re.compile(rf"(\.{NAME.pattern})?\.[0-9a-f]{{8}}\.tmp")  # what a killed writer leaves
_PATIENCE = 120  # seconds to wait for another process


class Folder:
    """Each version of the format has a subfolder, so that an older release, which would take newer
    files for damaged, can share the folder. Those of release 0.2 are read where they lie."""

    def __init__(self, path: StrPath) -> None:
        """Makes the folder or refuses it."""
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise ValueError(f"reuse_dir must be the path of a folder, not {path!r}")
        self.path = expanded(path).resolve()
        self.current, self._older = self.path / "v3", self.path / "v2"
        try:
            with self.locked():
                check_writable(self.current / "lock")
        except OSError as error:
            raise ValueError(
                f"cannot use {path} as reuse_dir: {error.strerror or error}; name a folder of "
                "your own"
            ) from None

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Makes the folder too, since someone may have deleted it."""
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.current.mkdir(mode=0o700, exist_ok=True)
        with ExitStack() as locks:
            for subfolder in self._subfolders():
                locks.enter_context(FileLock(subfolder / "lock", timeout=_PATIENCE, mode=0o600))
            yield

    def revision(self) -> bytes:
        """Stays the same until some process calls `revise`. It spares a listing in each request."""
        with suppress(FileNotFoundError):
            if revision := (self.current / "revision").read_bytes():
                return revision
        return self.revise()

    def revise(self) -> bytes:
        """Call it before adding or deleting files, so that others notice even a killed process."""
        revision = secrets.token_bytes(16)
        file = os.open(self.current / "revision", os.O_WRONLY | os.O_CREAT, 0o600)
        with open(file, "wb") as opened:
            opened.write(revision)
        return revision

    def listing(self) -> dict[str, os.DirEntry[str]]:
        """Our files, by path."""
        found = {}
        for subfolder in self._subfolders():
            with os.scandir(subfolder) as entries:
                for entry in entries:
                    ours = NAME.fullmatch(entry.name) or _DRAFT.fullmatch(entry.name)
                    if ours and entry.is_file():
                        found[entry.path] = entry
        return found

    def _subfolders(self) -> list[Path]:
        return [self.current, self._older] if self._older.is_dir() else [self.current]
