"""numba's cache of compiled kernels, with a checksum at the end of each file.

numba trusts its files: a truncated one raises on every run, and a corrupt one is executed.
"""

import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from numba.core.caching import IndexDataCacheFile

from ..notice import say_once


def cache_on_disk(dispatcher: Any) -> None:
    try:
        dispatcher.enable_caching()
    except RuntimeError:
        say_once("no folder is writable, so kernels compile on every run; set NUMBA_CACHE_DIR")
    else:
        dispatcher._cache._cache_file.__class__ = _CheckedFiles


def is_kept(dispatcher: Any) -> bool:
    return dispatcher.stats.cache_path is not None


def lacks(dispatcher: Any, types: tuple[Any, ...]) -> bool:
    """Whether the disk has no such version of a kernel that is kept."""
    cache = dispatcher._cache
    key = cache._index_key(types, dispatcher.targetctx.codegen())
    return key not in cache._cache_file._load_index()


class _CheckedFiles(IndexDataCacheFile):
    """A damaged file counts as absent, so its kernel is compiled and written again."""

    def _load_index(self) -> Any:
        return super()._load_index() if _is_whole(self._index_path) else {}

    def _load_data(self, name: str) -> Any:
        return super()._load_data(name) if _is_whole(self._data_path(name)) else None

    @contextmanager
    def _open_for_write(self, path: str) -> Iterator[io.BytesIO]:
        yield (content := io.BytesIO())
        with super()._open_for_write(path) as file:
            file.write(content.getvalue() + _checksum(content.getvalue()))


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(4, "little")


def _is_whole(path: str) -> bool:
    try:
        content = Path(path).read_bytes()
    except FileNotFoundError:
        return False
    if not (whole := content[-4:] == _checksum(content[:-4]) and any(content)):
        say_once(f"a cached kernel in {Path(path).parent} is damaged, and will be replaced")
    return whole
