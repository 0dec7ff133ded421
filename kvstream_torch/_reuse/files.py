"""The files of a reuse folder. All are archives, named by a SHA-256 of a scope and some tokens.

NAME.pages   a segment: four sealed groups of every streamed layer. NAME covers the tokens up to
             their end, and a checksum, since two readings of the same tokens can differ slightly
NAME.state   a checkpoint after those tokens
NAME.prompt  a sequence's tokens, the rest of its layers, and the names of its other files

So sequences that begin alike name the same files, and a new turn writes only what it adds.
"""

import hashlib
import json
import math
import re
import secrets
import weakref
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .._base.options import Options
from .._hf.states import copied, pack, unpack
from .._saving.archive import (
    Archive,
    DamagedFileError,
    ParseError,
    TensorParts,
    open_archive,
    write_archive,
)
from .._saving.layers import (
    Piece,
    SequenceData,
    Tensors,
    read_groups,
    read_layer,
    write_groups,
    write_layer,
)
from .._saving.migrations import upgraded_scope
from .._stream.arena import Group
from .._stream.snapshot import Snapshot
from ..kernels.layout import FIRST, GROUP, sealed_groups
from .loading import FiledLayers
from .prefix import Checkpoint, Prefix
from .scope import Scope

NAME = re.compile(r"[0-9a-f]{64}\.(prompt|pages|state)")
_SEGMENT_GROUPS = 4
_SCOPE_PARTS = "model", "conditions", "tenant"
_HEADER_BYTES, _TENSOR_BYTES = 1024, 256  # the most that an archive adds, in all and for a tensor
# Each segment's, by its last group, so that a turn of a long chat checks only what it added.
_checksums: "weakref.WeakKeyDictionary[Group, int]" = weakref.WeakKeyDictionary()


@dataclass(eq=False)
class Stored(Prefix):
    """Its `checkpoints` are the names of their files."""

    folder: Path
    name: str
    segments: list[str]

    @property
    def names(self) -> list[str]:
        """Of all its files, with its own first."""
        return [self.name, *self.segments, *(self.checkpoints or {}).values()]


@dataclass(eq=False)
class Unwritten(Prefix):
    """A sequence that any thread may write."""

    layers: dict[int, SequenceData]  # in RAM
    snapshots: Mapping[int, Snapshot]  # which own those layers' pages

    @classmethod
    def of(cls, prefix: Prefix, snapshots: Mapping[int, Snapshot]) -> "Unwritten":
        layers = {index: snapshot.on_host() for index, snapshot in snapshots.items()}
        return cls(prefix.scope, prefix.tokens, prefix.checkpoints, layers, snapshots)


def planned(folder: Path, prefix: Unwritten) -> Stored:
    """Names a sequence's files."""
    scope, tokens = prefix.scope, prefix.tokens
    count = sealed_groups(len(tokens)) // _SEGMENT_GROUPS if prefix.layers else 0
    ends = [FIRST + (number + 1) * _SEGMENT_GROUPS * GROUP for number in range(count)]
    stops = sorted(prefix.checkpoints or ())
    states = dict(zip(stops, _names(scope, tokens, stops, "state"), strict=True))
    (name,) = _names(scope, tokens, [len(tokens)], "prompt")
    segments = []
    for number, by_tokens in enumerate(_names(scope, tokens, ends, "pages")):
        reading = f"{by_tokens} {_checksum(prefix, number)}"
        segments.append(f"{hashlib.sha256(reading.encode()).hexdigest()}.pages")
    return Stored(
        scope, tokens, None if prefix.checkpoints is None else states, folder, name, segments
    )


class NewFiles:
    """Those of a sequence's files that are not `present`, as views that are ready to be written."""

    def __init__(self, stored: Stored, new: Unwritten, present: Collection[str]) -> None:
        self._folder = stored.folder
        self._contents: dict[str, tuple[Tensors, dict[str, Any]]] = {}
        in_segments = len(stored.segments) * _SEGMENT_GROUPS
        rest = {
            index: replace(data, pieces=_between(data, in_segments, sealed_groups(data.cells)))
            for index, data in new.layers.items()
        }
        for start, name in zip(
            range(0, in_segments, _SEGMENT_GROUPS), stored.segments, strict=True
        ):
            if name not in present:
                tensors, _ = self._begin(name)
                for index, data in new.layers.items():
                    pieces = _between(data, start, start + _SEGMENT_GROUPS)
                    write_groups(data, pieces, _prefix(index), 0, tensors)
        for stop, name in (stored.checkpoints or {}).items():
            if name not in present:
                tensors, description = self._begin(name)
                states = (new.checkpoints or {})[stop].items()
                description["layers"] = {i: pack(s, f"layers.{i}", tensors) for i, s in states}
        # The prompt's own file goes last, so it never names one that is not there.
        tensors, description = self._begin(stored.name)
        tensors["tokens"] = TensorParts.of(torch.from_numpy(stored.tokens))
        real = torch.ones(1, len(stored.tokens), dtype=torch.bool)
        description |= {
            "scope": {part: getattr(stored.scope, part) for part in _SCOPE_PARTS},
            "streams": {i: write_layer([d], real, _prefix(i), tensors) for i, d in rest.items()},
            "segments": stored.segments,
            "states": stored.checkpoints,
        }

    def sizes(self) -> dict[str, int]:
        """The most that each file will take."""
        return {
            name: _HEADER_BYTES
            + len(json.dumps(json.dumps(description)))
            + sum(_TENSOR_BYTES + math.prod(t.shape) * t.dtype.itemsize for t in tensors.values())
            for name, (tensors, description) in self._contents.items()
        }

    def write(self) -> None:
        for name, (tensors, description) in self._contents.items():
            _make_way(self._folder / name)
            write_archive(self._folder / name, tensors, description, private=True)

    def _begin(self, name: str) -> tuple[Tensors, dict[str, Any]]:
        return self._contents.setdefault(name, ({}, {"name": name}))


def read_prompt(path: Path) -> Stored:
    """Reads the tokens only. The file's name vouches for them, and for the scope."""
    with _opened(path, verify=False) as archive:
        description = archive.description
        tokens = archive.tensor("tokens", torch.int32, None).numpy().copy()
        recorded = Scope(**description["scope"])
        if not len(tokens) or _names(recorded, tokens, [len(tokens)], "prompt") != [path.name]:
            raise ParseError("its tokens do not match its name")
        scope = Scope(**upgraded_scope(description["scope"]))
        states = description["states"]
        states = None if states is None else {int(stop): name for stop, name in states.items()}
        stored = Stored(scope, tokens, states, path.parent, path.name, description["segments"])
        if not all(map(NAME.fullmatch, stored.names)):
            raise ParseError("it names a file that cannot be ours")
        if not all(0 < stop <= len(tokens) for stop in states or ()):
            raise ParseError("its checkpoints are impossible")
        return stored


def read_layers(stored: Stored, cells: int, options: Mapping[int, Options]) -> FiledLayers:
    """What a cut to `cells` needs of each layer. Later segments are not read."""
    in_segments, layers = len(stored.segments) * _SEGMENT_GROUPS, {}
    with _opened(stored.folder / stored.name) as archive:
        for index, own in options.items():
            described = archive.description["streams"][str(index)]
            (layers[index],), _ = read_layer(archive, _prefix(index), described, own, in_segments)
            if layers[index].cells != len(stored.tokens):
                raise ParseError("its layers differ in length")
    parts: dict[int, tuple[SequenceData, list[Piece]]] = {
        index: (data.enough_for(cells), []) for index, data in layers.items()
    }
    wanted = max((sealed_groups(data.cells) for data, _ in parts.values()), default=0)
    for name in stored.segments[: math.ceil(wanted / _SEGMENT_GROUPS)]:
        with _opened(stored.folder / name) as archive:
            for index, (data, pieces) in parts.items():
                pieces.append(read_groups(archive, data, _prefix(index), 0, _SEGMENT_GROUPS))
    for index, (_, pieces) in parts.items():
        pieces += layers[index].pieces
    return dict(parts)


def read_checkpoint(stored: Stored, stop: int) -> Checkpoint:
    assert stored.checkpoints is not None
    with _opened(stored.folder / stored.checkpoints[stop]) as archive:
        layers = archive.description["layers"].items()
        checkpoint = {int(index): unpack(state, archive) for index, state in layers}
    return copied(checkpoint, torch.device("cpu"))  # off the file


@contextmanager
def _opened(path: Path, verify: bool = True) -> Iterator[Archive]:
    """The body must only parse, since a ValueError in it condemns the file. It raises
    FileNotFoundError if another process deletes or replaces the file meanwhile."""
    inode = path.stat().st_ino
    try:
        with open_archive(path, verify=verify) as archive:
            if archive.description["name"] != path.name:
                raise ParseError("it was written under another name")
            yield archive
    except DamagedFileError:
        raise
    except ValueError as error:
        raise DamagedFileError(path, error) from None
    finally:
        if path.stat().st_ino != inode:
            raise FileNotFoundError(path)


def _make_way(path: Path) -> None:
    """Clears a name of ours of anything but a file. A folder with contents is only renamed."""
    if path.is_symlink() or not (path.is_dir() or path.is_file()):
        path.unlink(missing_ok=True)
    elif path.is_dir() and any(path.iterdir()):
        path.rename(path.with_name(f"{path.name}.moved-{secrets.token_hex(4)}"))
    elif path.is_dir():
        path.rmdir()


def _between(data: SequenceData, start: int, stop: int) -> list[Piece]:
    """Views of these of a layer's groups."""
    found, first = [], 0
    for pages, headers in data.pieces:
        end = first + len(pages)
        if first < stop and start < end:
            span = slice(max(start - first, 0), stop - first)
            found.append((pages[span], headers[span]))
        first = end
    return found


def _checksum(new: Unwritten, segment: int) -> int:
    """Tells readings apart. A difference in any layer reaches the last one's keys."""
    start, stop, last = segment * _SEGMENT_GROUPS, (segment + 1) * _SEGMENT_GROUPS, max(new.layers)
    if (group := new.snapshots[last].groups[stop - 1]) not in _checksums:
        checksum = 0
        for part in zip(*_between(new.layers[last], start, stop), strict=True):  # pages, headers
            for piece in part:
                checksum = zlib.crc32(piece.flatten().numpy().tobytes(), checksum)
        _checksums[group] = checksum
    return _checksums[group]


def _names(scope: Scope, tokens: np.ndarray, ends: Iterable[int], kind: str) -> list[str]:
    """One for the tokens before each of the ascending `ends`."""
    hashed, start, names = hashlib.sha256(scope.digest), 0, []
    for end in ends:
        hashed.update(tokens[start:end].astype("<i4").tobytes())
        names.append(f"{hashed.hexdigest()}.{kind}")
        start = end
    return names


def _prefix(layer: int) -> str:
    return f"layers.{layer}.stream"
