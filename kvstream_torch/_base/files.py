"""Writing files so that a failure loses nothing."""

import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

StrPath = str | os.PathLike[str]


def expanded(path: StrPath) -> Path:
    """With a leading ~ read as a shell reads it."""
    return Path(os.path.expanduser(path))


@contextmanager
def atomic_write(path: StrPath, private: bool = False) -> Iterator[BinaryIO]:
    """A file that takes the path's place only once it is whole and on the disk.

    It gets the permissions of the file that it replaces. A `private` one is its owner's alone.
    """
    check_writable(path)
    target = expanded(path).resolve()
    earlier = target.stat() if target.exists() else None
    opener = partial(os.open, mode=0o600 if private or earlier else 0o666)
    draft = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.tmp")
    try:
        with open(draft, "xb", opener=opener) as file:
            if earlier and not private:
                _inherit_permissions(draft, earlier)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _inherit_permissions(path: Path, earlier: os.stat_result) -> None:
    with suppress(OSError):  # the group is not ours to give, or the file system has no modes
        if path.stat().st_gid != earlier.st_gid:
            os.chown(path, -1, earlier.st_gid)
        path.chmod(stat.S_IMODE(earlier.st_mode))


def check_writable(path: StrPath) -> None:
    """Give it the path as it was typed, since a Path drops a final slash."""
    if os.path.basename(path) in ("", ".", ".."):
        raise ValueError(f"cannot write {os.fspath(path)!r}: it names a folder; name a file")
    target = expanded(path).resolve()
    if target.exists() and not target.is_file():
        kind = "a folder" if target.is_dir() else "not a regular file"
        raise ValueError(f"cannot write {path}: it is {kind}; name a file")
    if not target.parent.is_dir():
        raise ValueError(f"cannot write {path}: there is no folder {target.parent}; create it")
    try:
        probe = target.with_name(f".{secrets.token_hex(4)}.tmp")
        probe.touch(exist_ok=False)
        probe.unlink()
        if target.exists():
            target.open("ab").close()
    except OSError as error:
        raise ValueError(f"cannot write {path}: {error.strerror}; choose another path") from None
