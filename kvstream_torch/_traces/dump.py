"""Writing the selections of a live run as a trace."""

import os
import sys
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from io import FileIO
from typing import TYPE_CHECKING

import numpy as np
import torch.distributed

from .._base.files import StrPath, check_writable, expanded
from .._stream.hooks import SelectedPages
from .._stream.stream import KVStream
from .sidecar import Sidecar, sidecar_path, write_sidecar

if TYPE_CHECKING:
    from .._hf.cache import StreamingCache


@contextmanager
def dump_kv_select(source: "KVStream | StreamingCache", path: StrPath) -> Iterator[None]:
    """Writes every resolve call to `path` as it happens, and a sidecar to `path` + '.json'.

    In the path, `{rank}` stands for the process's rank under torch.distributed.
    """
    streams = {0: source} if isinstance(source, KVStream) else getattr(source, "streams", None)
    if not streams:
        raise ValueError("source must be a KVStream, or a StreamingCache that streams some layer")
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    rank = torch.distributed.get_rank() if distributed else 0
    with ExitStack() as stack:
        own_path = os.fspath(path).replace("{rank}", str(rank))
        file = stack.enter_context(_claim(own_path, rank, distributed))
        writer = _Writer(file, streams, rank)
        stack.callback(writer.update_sidecar)
        for layer, stream in streams.items():
            stack.enter_context(stream.register_select_hook(partial(writer.write, layer)))
        yield


def _claim(given: StrPath, rank: int, may_rename: bool) -> FileIO:
    """Opens and empties the trace, unless another dump is writing it."""
    check_writable(given)
    path = expanded(given)
    check_writable(sidecar_path(path))
    file = FileIO(path, "a")
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            if not may_rename:
                raise ValueError(f"another dump is writing {path}; choose another path") from None
            own = path.with_suffix(f".rank{rank}{path.suffix}")
            warnings.warn(f"another rank is writing {path}, so this one writes {own}", stacklevel=4)
            return _claim(own, rank, may_rename=False)
        except OSError:
            pass  # this file system has no locks
    file.truncate(0)
    return file


class _Writer:
    def __init__(self, file: FileIO, streams: Mapping[int, KVStream], rank: int) -> None:
        self.file, self.streams, self.rank = file, streams, rank
        self.whole_bytes = 0
        self.pools: dict[tuple[int, int, int], int] = {}  # (layer, sequence, head): its number
        self.events_before = {layer: Counter(stream._events) for layer, stream in streams.items()}
        self.warm = any(stream.stats().lookups for stream in streams.values())
        self.described: dict[int, object] = {}  # for each layer, what the sidecar already covers
        self.update_sidecar()

    def write(self, layer: int, selected: SelectedPages) -> None:
        pages, weights, counts = (part.numpy() for part in vars(selected).values())
        records = []
        for (sequence, head), count in np.ndenumerate(counts):
            number = self.pools.setdefault((layer, sequence, head), len(self.pools))
            if count:
                records += [
                    np.array([number, count], "<i4").tobytes(),
                    pages[sequence, head, :count].astype("<i4").tobytes(),
                    weights[sequence, head, :count].astype("<f4").tobytes(),
                ]
        state = counts.shape, frozenset(self._events(layer))
        if self.described.get(layer) != state:
            self.update_sidecar()
            self.described[layer] = state
        self._append(b"".join(records))

    def _append(self, data: bytes) -> None:
        """All of it or none, even on Ctrl-C or a full disk."""
        try:
            rest = memoryview(data)
            while rest:
                rest = rest[os.write(self.file.fileno(), rest) :]
        except BaseException:
            with suppress(OSError):
                self.file.truncate(self.whole_bytes)
            raise
        self.whole_bytes += len(data)

    def _events(self, layer: int) -> Counter[str]:
        return self.streams[layer]._events - self.events_before[layer]

    def update_sidecar(self) -> None:
        events = Counter({"warm_start": int(self.warm)})
        for layer in self.streams:
            events |= self._events(layer)
        stream = next(iter(self.streams.values()))
        options = stream._options
        sidecar = Sidecar(
            page=options.page,
            bytes_per_page=options.layout(stream._head_dim).page_bytes,
            slots=options.slots,
            evict=options.evict,
            half_life=options.half_life,
            rank=self.rank,
            events=dict(events),
            pools=[
                {"pool": number, "layer": layer, "sequence": sequence, "head": head}
                for (layer, sequence, head), number in self.pools.items()
            ],
        )
        write_sidecar(self.file.name, sidecar)
