"""Writing files so that a failure loses nothing."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

StrPath = str | os.PathLike[str]


@contextmanager
def atomic_write(path: StrPath) -> Iterator[BinaryIO]:
    """A file that takes the path's place only once it is whole and on the disk."""
    check_writable(path)
    target = Path(path).resolve()
    draft = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.tmp")
    try:
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def check_writable(path: StrPath) -> None:
    target = Path(path).resolve()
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
