"""The file of `KVStream.save`."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .._base.files import StrPath
from .._base.options import Options
from .archive import STREAM, ParseError, open_archive, write_archive
from .layers import SequenceData, Tensors, read_layer, write_layer
from .options import describe_options, merged_options


class SavedStream(NamedTuple):
    kv_heads: int
    head_dim: int
    options: Options
    rows: Sequence[SequenceData]  # none for an unused stream
    real: Any  # bool [rows, positions], False for padding


def write_stream(path: StrPath, stream: SavedStream) -> None:
    tensors: Tensors = {}
    description = {
        "kv_heads": stream.kv_heads,
        "head_dim": stream.head_dim,
        "options": describe_options(stream.options),
        "stream": write_layer(stream.rows, stream.real, "stream", tensors),
    }
    write_archive(path, tensors, description, kind=STREAM)


def read_stream(path: StrPath, given: Mapping[str, Any]) -> SavedStream:
    """The options that are `given` replace the saved ones."""
    with open_archive(path, kind=STREAM) as archive:
        saved, options = archive.description, Options(**merged_options(archive, given))
        shape = saved["kv_heads"], saved["head_dim"]
        if any(type(size) is not int or size < 1 for size in shape):
            raise ParseError("its head sizes are impossible")
        rows, real = read_layer(archive, "stream", saved["stream"], options)
    return SavedStream(*shape, options, rows, real)
