"""How many cells a query attended to. Under a threshold that depends on the data, as time does."""

from collections.abc import Collection

from .._stream.stream import KVStream
from ..kernels.layout import GROUP, sealed_groups


def decoded_cells(streams: Collection[KVStream], steps: int) -> float | None:
    """The mean for a KV head, in streams of one sequence after `steps` single tokens."""
    means = []
    for stream in streams:
        lengths = range(stream.length - steps + 1, stream.length + 1)
        window = sum(length - GROUP * sealed_groups(length) for length in lengths)
        paged = stream.stats().lookups * stream._options.page / stream._kv_heads
        means.append((window + paged) / steps)
    return sum(means) / len(means) if means else None
