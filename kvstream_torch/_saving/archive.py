"""A safetensors file that is written piece by piece, and sealed with a checksum.

The library's own writer needs each tensor whole in memory, which would be a second copy of the
store. Its reader opens these files.
"""

import json
import math
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from .._base.files import StrPath, atomic_write, expanded
from .migrations import upgrade

CACHE, STREAM = "kvstream-torch cache", "kvstream-torch stream"  # the kinds of file
_LOADERS = {CACHE: "StreamingCache.load", STREAM: "KVStream.load"}
VERSION = 4
_DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


@dataclass
class TensorParts:
    """A tensor to be written, which need not be in one piece."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    pieces: Iterable[Tensor]  # in order, along the first dimension

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorParts":
        return cls(tensor.dtype, tuple(tensor.shape), [tensor])


def write_archive(
    path: StrPath,
    tensors: dict[str, TensorParts],
    description: dict[str, Any],
    private: bool = False,
    kind: str = CACHE,
) -> None:
    """A `private` file can be read by its owner alone."""
    # The widest types go first, so that every tensor is aligned.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)
    metadata = {"kind": kind, "version": str(VERSION), "description": json.dumps(description)}
    header: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name, entry in [*ordered, ("checksum", TensorParts(torch.uint8, (4,), []))]:
        start, end = end, end + math.prod(entry.shape) * entry.dtype.itemsize
        dtype = _DTYPE_NAMES[entry.dtype]
        header[name] = {"dtype": dtype, "shape": entry.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with atomic_write(path, private) as file:
        file.write(opening := len(text).to_bytes(8, "little") + text)
        checksum = zlib.crc32(opening)
        for _, entry in ordered:
            for piece in entry.pieces:
                if piece.numel():
                    data = piece.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data
                    file.write(data)
                    checksum = zlib.crc32(data, checksum)
        file.write(checksum.to_bytes(4, "little"))


class ParseError(ValueError):
    """The contents make no sense; `parsing` adds the path and the remedy."""


class DamagedFileError(ValueError):
    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(path, cause)
        self.path, self.cause = path, cause

    def __str__(self) -> str:
        return (
            f"{self.path} is damaged, cut short or not a saved cache ({self.cause}); if it is "
            "compressed or a Git LFS pointer, get the original, or else prefill and save again"
        )


class Archive:
    """A file of any version, as today's."""

    def __init__(self, file: Any) -> None:
        self.file = file
        self.version = int(file.metadata()["version"])
        self.description = json.loads(file.metadata()["description"])
        self._replaced = upgrade(self.version, self.description, file)

    def any_tensor(self, name: str) -> Tensor:
        """A view of the mapped file, which outlives the archive."""
        return self._replaced[name] if name in self._replaced else self.file.get_tensor(name)

    def tensor(self, name: str, dtype: torch.dtype, *shape: int | None) -> Tensor:
        """The same, if it has this dtype and shape. None is any size."""
        sizes = (found := self.any_tensor(name)).shape
        fits = len(sizes) == len(shape) and all(map(lambda a, b: b in (None, a), sizes, shape))
        if not fits or found.dtype != dtype:
            raise ParseError(f"{name} has the wrong shape or dtype")
        return found


@contextmanager
def open_archive(path: StrPath, verify: bool = True, kind: str = CACHE) -> Iterator[Archive]:
    """For a body that is all `parsing`. Whatever is built from the contents belongs after it."""
    with opened(path, verify, kind) as archive, parsing(path):
        yield archive


@contextmanager
def opened(path: StrPath, verify: bool = True, kind: str = CACHE) -> Iterator[Archive]:
    if not (path := expanded(path)).is_file():
        raise FileNotFoundError(f"there is no saved cache at {path}; check the path")
    path.open("rb").close()  # safetensors would report any failure to open as a missing file
    with ExitStack() as stack:
        with parsing(path):
            file = stack.enter_context(safe_open(path, "pt"))
            _check_kind(path, file.metadata() or {}, kind)
            if verify:
                _verify(path)
            archive = Archive(file)
        yield archive


def _check_kind(path: Path, metadata: dict[str, str], kind: str) -> None:
    if (found := metadata.get("kind")) not in _LOADERS:
        raise ValueError(f"{path} is not a saved kvstream cache; make one with cache.save")
    if found != kind:
        raise ValueError(f"{path} holds a {found}; open it with {_LOADERS[found]}")
    if (version := metadata["version"]) not in map(str, range(1, VERSION + 1)):
        raise ValueError(
            f"{path} has format version {version}, and this release reads up to version "
            f"{VERSION}; upgrade to a newer kvstream-torch"
        )


@contextmanager
def parsing(path: StrPath) -> Iterator[None]:
    """Anything odd that the body meets in a file's contents becomes one clear error."""
    try:
        yield
    except (
        SafetensorError,
        ParseError,
        json.JSONDecodeError,
        LookupError,
        TypeError,
        AttributeError,
        RecursionError,
    ) as error:
        raise DamagedFileError(expanded(path), error) from None


def _verify(path: Path) -> None:
    checksum, left = 0, path.stat().st_size - 4
    with path.open("rb") as file:
        while left > 0 and (block := file.read(min(left, 2**22))):
            checksum, left = zlib.crc32(block, checksum), left - len(block)
        if file.read() != checksum.to_bytes(4, "little"):
            raise ParseError("its checksum does not match")
