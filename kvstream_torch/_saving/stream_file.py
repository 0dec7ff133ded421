"""A file that holds one stream."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from .._base.files import StrPath
from .archive import STREAM, Entry, open_archive, write_archive
from .options import describe_options, merged_options
from .snapshot import restore, snapshot

if TYPE_CHECKING:
    from .._stream.stream import KVStream

_Stream = TypeVar("_Stream", bound="KVStream")


def save_stream(stream: "KVStream", path: StrPath) -> None:
    entries: dict[str, Entry] = {}
    description = {
        "kv_heads": stream._kv_heads,
        "head_dim": stream._head_dim,
        "options": describe_options(stream._options),
        "stream": snapshot(stream, "stream", entries),
    }
    write_archive(path, entries, description, kind=STREAM)


def load_stream(
    kind: type[_Stream], path: StrPath, device: torch.device, options: Mapping[str, Any]
) -> _Stream:
    with open_archive(path, kind=STREAM) as archive:
        saved = archive.description
        stream = kind(saved["kv_heads"], saved["head_dim"], **merged_options(archive, options))
        restore(stream, archive, "stream", saved["stream"], device)
    return stream
