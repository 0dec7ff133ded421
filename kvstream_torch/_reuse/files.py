"""The files of a reuse folder. All are archives, named by a SHA-256 of a scope and some tokens.

NAME.pages   four sealed groups of every streamed layer; NAME covers the tokens up to their end
NAME.state   the sliding and recurrent layers after those tokens
NAME.prompt  a sequence's tokens, the rest of its streams, and the names of its other files

So sequences that begin alike name the same files, and a new turn writes only what it adds.
"""

import hashlib
import json
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .._hf.states import copied, pack, unpack
from .._saving.archive import Archive, DamagedError, Entry, open_archive, write_archive
from .._saving.snapshot import restore, snapshot
from .._stream.stream import KVStream
from ..kernels.layout import FIRST, GROUP, sealed_groups
from .prefix import Checkpoint, Held, Prefix
from .scope import Scope

_SEGMENT_GROUPS = 4
_BY_GROUP = re.compile(r"\.stream\.(pages|headers)")  # a snapshot's tensors that are split
_HEADER_BYTES, _ENTRY_BYTES = 1024, 256  # the most that an archive adds, in all and for a tensor


class BadFileError(Exception):
    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(f"{path} is damaged or half written ({cause})")
        self.path = path


@dataclass(eq=False)
class Stored(Prefix):
    path: Path
    segments: list[str]
    states: dict[int, str]  # by length

    @cached_property
    def files(self) -> set[str]:
        return {self.path.name, *self.segments, *self.states.values()}


class Plan:
    """The files of one sequence, ready to be written. `states` names those of earlier ones."""

    def __init__(self, folder: Path, held: Held, states: dict[int, str | None]) -> None:
        self._folder = folder
        self._contents: dict[str, tuple[dict[str, Entry], dict[str, Any]]] = {}
        entries = {"tokens": Entry.of(torch.from_numpy(held.tokens))}
        streams = {
            index: snapshot(stream, f"layers.{index}.stream", entries)
            for index, stream in held.streams.items()
        }
        count = sealed_groups(len(held.tokens)) // _SEGMENT_GROUPS if streams else 0
        ends = [FIRST + (number + 1) * _SEGMENT_GROUPS * GROUP for number in range(count)]
        segments = _names(held.scope, held.tokens, ends, "pages")
        for name in segments:
            self._contents[name] = {}, {"name": name}
        for key in filter(_BY_GROUP.search, list(entries)):
            *parts, entries[key] = _split(entries[key], count)
            for name, part in zip(segments, parts, strict=True):
                self._contents[name][0][key] = part

        own = _names(held.scope, held.tokens, states, "state")
        named = {stop: states[stop] or name for stop, name in zip(states, own, strict=True)}
        for stop, name in named.items():
            self._contents[name] = _packed(held.checkpoints.get(stop, {}), name)

        (self._name,) = _names(held.scope, held.tokens, [len(held.tokens)], "prompt")
        self._contents[self._name] = (
            entries,
            {
                "name": self._name,
                "scope": asdict(held.scope),
                "streams": streams,
                "segments": segments,
                "states": None if held.stops is None else named,
            },
        )

    @cached_property
    def sizes(self) -> dict[str, int]:
        """The most that each file will take."""
        return {
            name: _HEADER_BYTES
            + len(json.dumps(json.dumps(description)))
            + sum(_ENTRY_BYTES + math.prod(e.shape) * e.dtype.itemsize for e in entries.values())
            for name, (entries, description) in self._contents.items()
        }

    def write(self) -> Path:
        """The prompt's own file goes last, so it never names one that is not there."""
        for name, (entries, description) in self._contents.items():
            if name == self._name or not (self._folder / name).exists():
                write_archive(self._folder / name, entries, description, private=True)
        return self._folder / self._name


def read_prompt(path: Path) -> Stored:
    """Reads the tokens only. The file's name vouches for them, and for the scope."""
    with _opened(path, verify=False) as archive:
        description = archive.description
        scope = Scope(**description["scope"])
        tokens = archive.tensor("tokens", torch.int32, None).numpy().copy()
        if _names(scope, tokens, [len(tokens)], "prompt") != [path.name]:
            raise DamagedError("its tokens do not match its name")
        states = {int(stop): str(name) for stop, name in (description["states"] or {}).items()}
        stops = None if description["states"] is None else sorted(states)
        return Stored(scope, tokens, stops, path, list(map(str, description["segments"])), states)


def load(
    stored: Stored, stop: int, streams: dict[int, KVStream], devices: dict[int, torch.device]
) -> Held:
    """Fills the unused `streams` whole, and reads the one checkpoint at `stop`."""
    folder, checkpoints = stored.path.parent, {}
    for name in stored.segments:  # one by one, so that the blame falls on the right file
        with _opened(folder / name):
            pass
    with _opened(stored.path) as archive, ExitStack() as stack:
        parts = [
            stack.enter_context(open_archive(folder / n, verify=False)) for n in stored.segments
        ]
        archive.file = _Joined([*(part.file for part in parts), archive.file])
        for index, stream in streams.items():
            state = archive.description["streams"][str(index)]
            restore(stream, archive, f"layers.{index}.stream", state, devices[index])
            if stream.length != len(stored.tokens):
                raise DamagedError("its layers differ in length")
    if stored.stops is not None:
        with _opened(folder / stored.states[stop]) as archive:
            layers = archive.description["layers"].items()
            checkpoint = {int(index): unpack(state, archive) for index, state in layers}
            checkpoints[stop] = copied(checkpoint, torch.device("cpu"))  # off the file
    return Held(stored.scope, stored.tokens, stored.stops and [stop], streams, checkpoints)


@contextmanager
def _opened(path: Path, verify: bool = True) -> Iterator[Archive]:
    try:
        with open_archive(path, verify=verify) as archive:
            if archive.description["name"] != path.name:
                raise DamagedError("it was written under another name")
            yield archive
    except (ValueError, FileNotFoundError) as error:
        raise BadFileError(path, error.__context__ or error) from None


def _names(scope: Scope, tokens: np.ndarray, ends: Iterable[int], kind: str) -> list[str]:
    """One for the tokens before each of the ascending `ends`."""
    hashed, start, names = hashlib.sha256(scope.digest), 0, []
    for end in ends:
        hashed.update(tokens[start:end].astype("<i4").tobytes())
        names.append(f"{hashed.hexdigest()}.{kind}")
        start = end
    return names


def _packed(checkpoint: Checkpoint, name: str) -> tuple[dict[str, Entry], dict[str, Any]]:
    entries: dict[str, Entry] = {}
    layers = {index: pack(state, f"layers.{index}", entries) for index, state in checkpoint.items()}
    return entries, {"name": name, "layers": layers}


def _split(entry: Entry, segments: int) -> list[Entry]:
    """That many segments, and then the rest. They are views, along the first dimension."""
    pieces: list[list[torch.Tensor]] = [[] for _ in range(segments + 1)]
    group = 0
    for piece in entry.pieces:
        while len(piece):
            number = min(group // _SEGMENT_GROUPS, segments)
            count = min(len(piece), _SEGMENT_GROUPS - group % _SEGMENT_GROUPS)
            pieces[number].append(piece[:count])
            piece, group = piece[count:], group + count
    return [Entry(entry.dtype, (sum(map(len, own)), *entry.shape[1:]), own) for own in pieces]


class _Joined:
    """Shows a prompt's file and its segments as the one file that `restore` expects."""

    def __init__(self, files: list[Any]) -> None:
        self._files = files

    def get_slice(self, name: str) -> Any:
        own = self._files[-1].get_slice(name)
        return _JoinedSlice(self.get_tensor(name), own) if _BY_GROUP.search(name) else own

    def get_tensor(self, name: str) -> torch.Tensor:
        if not _BY_GROUP.search(name):
            return self._files[-1].get_tensor(name)
        return torch.cat([file.get_tensor(name) for file in self._files])


class _JoinedSlice:
    def __init__(self, tensor: torch.Tensor, last: Any) -> None:
        self._tensor, self.get_dtype = tensor, last.get_dtype

    def get_shape(self) -> list[int]:
        return list(self._tensor.shape)

    def __getitem__(self, index: slice) -> torch.Tensor:
        return self._tensor[index]
