"""Writing the selections of a live run as a trace."""

import os
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from io import FileIO
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch.distributed

from .._base.files import StrPath, check_writable, expanded
from .._base.options import Options
from .._stream.hooks import Hook, SelectedPages
from .._stream.packed import PackedCache
from .._stream.stats import Stats
from .._stream.stream import KVStream
from .sidecar import Sidecar, sidecar_path, write_sidecar

if TYPE_CHECKING:
    from .._hf.cache import StreamingCache


class _Traced(NamedTuple):
    """What a dump needs of one layer."""

    options: Options
    page_bytes: int
    events: Callable[[], Counter[str]]
    stats: Callable[[], Stats]
    hooked: Callable[[Hook], AbstractContextManager[object]]


@contextmanager
def dump_kv_select(
    source: "KVStream | StreamingCache | PackedCache", path: StrPath
) -> Iterator[None]:
    """Writes every resolve call to `path` as it happens, and a sidecar to `path` + '.json'.

    In the path, `{rank}` stands for the process's rank under torch.distributed.
    """
    if not (layers := _layers_of(source)):
        raise ValueError("source must be a KVStream, or a StreamingCache that streams some layer")
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    rank = torch.distributed.get_rank() if distributed else 0
    with ExitStack() as stack:
        own_path = os.fspath(path).replace("{rank}", str(rank))
        file = stack.enter_context(_claim(own_path, rank, distributed))
        writer = _Writer(file, layers, rank)
        stack.callback(writer.update_sidecar)
        for layer, traced in layers.items():
            stack.enter_context(traced.hooked(partial(writer.write, layer)))
        yield


def _layers_of(source: object) -> dict[int, _Traced]:
    if isinstance(source, PackedCache):
        return {index: _packed_layer(source, index) for index in source.layers}
    streams = {0: source} if isinstance(source, KVStream) else getattr(source, "streams", None)
    return {index: _stream_layer(stream) for index, stream in (streams or {}).items()}


def _stream_layer(stream: KVStream) -> _Traced:
    hooked, layout = (
        stream.register_select_hook,
        stream._options.layout(stream._head_dim, stream._latent),
    )
    return _Traced(stream._options, layout.page_bytes, lambda: stream._events, stream.stats, hooked)


def _packed_layer(cache: PackedCache, index: int) -> _Traced:
    """The trace's sequences are the rows. A row that is released counts as a reset."""

    @contextmanager
    def hooked(hook: Hook) -> Iterator[None]:
        cache.hooks[index].append(hook)
        try:
            yield
        finally:
            cache.hooks[index].remove(hook)

    layer = cache.layers[index]
    page_bytes = layer.store.layout.page_bytes
    return _Traced(layer.options, page_bytes, lambda: cache.events, layer.stats, hooked)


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
    def __init__(self, file: FileIO, layers: Mapping[int, _Traced], rank: int) -> None:
        self.file, self.layers, self.rank = file, layers, rank
        self.whole_bytes = 0
        self.pools: dict[tuple[int, int, int], int] = {}  # (layer, sequence, head): its number
        self.events_before = {layer: Counter(traced.events()) for layer, traced in layers.items()}
        self.warm = any(traced.stats().lookups for traced in layers.values())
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
        return self.layers[layer].events() - self.events_before[layer]

    def update_sidecar(self) -> None:
        events = Counter({"warm_start": int(self.warm)})
        for layer in self.layers:
            events |= self._events(layer)
        options, page_bytes, *_ = next(iter(self.layers.values()))
        sidecar = Sidecar(
            page=options.page,
            bytes_per_page=page_bytes,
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
