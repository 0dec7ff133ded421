"""A reuse folder's lock and listing. Restarts and other processes share it."""

import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from .._base.advice import setting
from .._base.files import StrPath, check_writable, expanded
from .._saving.archive import VERSION
from .files import NAME

_DRAFT = re.compile(rf"(\.{NAME.pattern})?\.[0-9a-f]{{8}}\.tmp")  # what a killed writer leaves
_PATIENCE, _LEAST_PATIENCE = 120, 0.1  # seconds to wait for another process


class Folder:
    """Each version of the format has a subfolder, since an older release would take newer files for
    damaged. A file appears and goes whole, so only those who add or delete need the lock."""

    def __init__(self, path: StrPath) -> None:
        """Makes the folder or refuses it."""
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise ValueError(f"{setting('reuse_dir')} must be the path of a folder, not {path!r}")
        self.path = expanded(path).resolve()
        self.current = self.path / f"v{VERSION}"
        try:
            self._make()
            check_writable(self.current / "lock")
            self._adopt_older()
        except OSError as error:
            raise ValueError(
                f"cannot use {path} as {setting('reuse_dir')}: {error.strerror or error}; name a "
                "folder of your own"
            ) from None

    @contextmanager
    def locked(self, waited: float = 0) -> Iterator[None]:
        self._make()  # someone may have deleted it
        with FileLock(
            self.current / "lock", timeout=max(_PATIENCE - waited, _LEAST_PATIENCE), mode=0o600
        ):
            yield

    def revision(self) -> bytes:
        """Stays the same until some process calls `revise`. It spares a listing in each request."""
        with suppress(FileNotFoundError):
            return (self.current / "revision").read_bytes()
        return b""

    def revise(self) -> bytes:
        """Call it before adding or deleting files, so that others notice even a killed process, and
        afterwards, for those who looked meanwhile."""
        revision = secrets.token_bytes(16)
        file = os.open(self.current / "revision", os.O_WRONLY | os.O_CREAT, 0o600)
        with open(file, "wb") as opened:
            opened.write(revision)
        return revision

    def listing(self) -> dict[str, os.DirEntry[str]]:
        """Our files, by path."""
        return _listing(self.current)

    def _make(self) -> None:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.current.mkdir(mode=0o700, exist_ok=True)

    def _adopt_older(self) -> None:
        """Moves the files of earlier versions in, as they are. Their readers migrate them."""
        older = [self.path / f"v{version}" for version in range(2, VERSION)]
        if entries := [entry for subfolder in older for entry in _listing(subfolder).values()]:
            with self.locked():
                self.revise()
                for entry in sorted(entries, key=lambda entry: entry.name.endswith(".prompt")):
                    with suppress(FileNotFoundError):  # another process was quicker
                        os.replace(entry.path, self.current / entry.name)
                self.revise()


def _listing(subfolder: Path) -> dict[str, os.DirEntry[str]]:
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(subfolder) as entries:
        ours = (
            each for each in entries if NAME.fullmatch(each.name) or _DRAFT.fullmatch(each.name)
        )
        return {entry.path: entry for entry in ours if entry.is_file()}
    return {}
