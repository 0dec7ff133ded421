"""All that has been read, in RAM and on disk: finding a prompt's longest prefix, and keeping it."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import wait
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from .._base.advice import setting
from .._base.files import StrPath
from .._base.options import Affects, Options, parse_bytes
from .._base.ram import is_out_of_memory
from .._hf.cache import StreamingCache
from .._hf.identity import ModelState
from .._hf.support import layer_devices
from .._stream.snapshot import Snapshot
from . import files
from .background import Background, Pending, Steps, result_of, with_memory
from .disk import DiskTier, is_worth_loading
from .folder import Folder
from .index import Match
from .loading import Destination, FiledLayers, loaded
from .parking import Parked
from .prefix import Checkpoint, Prefix, checkpoint_marks
from .ram import Held, RamTier
from .scope import Scope, conditions_of, hidden
from .writes import Writes


@dataclass(frozen=True)
class Found:
    """Where a prompt resumes, and from what."""

    length: int = 0
    snapshots: dict[int, Snapshot] = field(default_factory=dict)  # by layer, cut to `length`
    checkpoint: Checkpoint = field(default_factory=dict)  # at `length`. Copy it, never change it
    shared: int = 0  # the most leading tokens that any kept sequence has in common with the prompt
    marks: list[int] = field(default_factory=list)  # later lengths at which to take a checkpoint


class _Checked(NamedTuple):
    """A stored prompt whose files have been checked."""

    length: int
    layers: FiledLayers
    checkpoint: Checkpoint | None


Lookup = Pending[Found]


class Library:
    """It serves one model under one set of options, and one thread at a time. That thread waits for
    the disk only in `flush`, `close` and `clear`."""

    def __init__(
        self,
        model: Any,
        options: Options,
        ram: int | str,
        device: int | str,
        folder: StrPath | None,
        disk: int | str,
    ) -> None:
        self.heir = ""  # the tenant that, beside "", inherits the prompts from before tenants
        self._model, self._options, self._device = model, options, model.device
        self._ram = RamTier(parse_bytes("reuse_ram", ram), parse_bytes("reuse_device", device))
        self._background = Background()
        self._disk: DiskTier | None = None
        self._writes: Writes | None = None
        limit = parse_bytes("reuse_disk", disk)
        if folder is not None:
            self._open(folder, limit)
        self.keeps = bool(self._ram.limit or (self._disk and limit))

    @property
    def wake(self) -> Callable[[], object]:
        """Called, on another thread, whenever a poll or `tend` may have something to do."""
        return self._background.wake

    @wake.setter
    def wake(self, notify: Callable[[], object]) -> None:
        self._background.wake = notify

    @property
    def busy(self) -> bool:
        """Whether work for the disk holds memory, which comes back in `tend` after a wake."""
        return self._background.busy

    @property
    def ram_bytes(self) -> int:
        """With `device_bytes` among them."""
        return self._ram.catalog.bytes

    @property
    def device_bytes(self) -> int:
        return self._ram.catalog.device_bytes

    @property
    def disk_bytes(self) -> int:
        """As of the last lookup or write."""
        return self._disk.catalog.bytes if self._disk else 0

    def accepts(self, options: Options) -> bool:
        """Whether a cache that ran under these options may be kept."""
        return options.affecting(Affects.OUTPUT) == self._options.affecting(Affects.OUTPUT)

    def scope(
        self, state: ModelState, regime: str, token_types: bool = False, tenant: str = ""
    ) -> Scope | None:
        """None where a request must neither resume nor be kept. `regime` names its rotation."""
        if not self.keeps or state.adapters_vary or state.altered:
            return None
        if state.has_dropout:
            warnings.warn(
                "prompts are not reused while the model is in train mode, since dropout makes its "
                "keys random; call model.eval()",
                stacklevel=2,
            )
            return None
        model = self._model
        conditions = conditions_of(self._options, model.device, state.training, regime, token_types)
        return Scope(state.identity(model), conditions, hidden(tenant), tenant in ("", self.heir))

    def look_up(self, scope: Scope, tokens: np.ndarray, stateful: bool = False) -> Lookup:
        """The longest prefix of `tokens` that need not be read. `stateful` asks for `marks`."""
        return Pending(partial(self._look_up, scope, tokens, stateful))

    def keep(
        self,
        scope: Scope,
        tokens: np.ndarray,
        snapshots: Mapping[int, Snapshot],
        checkpoints: Mapping[int, Checkpoint] | None = None,
    ) -> None:
        """Adds a sequence, in place of those that it continues. The snapshots may hold more tokens.

        `checkpoints` are those that this request took, or None for a model that needs none. The
        sequence is kept up to the last of them.
        """
        own, length = None, len(tokens)
        if checkpoints is not None:
            own = {stop: state for stop, state in checkpoints.items() if 0 < stop <= length}
            length = max(own, default=0)
        if not length:
            return
        with _unless_memory_is_short():
            layers = {index: snapshot.cut(length) for index, snapshot in snapshots.items()}
            held = self._hold(Prefix(scope, tokens[:length].astype(np.int32), own), layers)
            if self._writes and self._disk and self._disk.limit:
                self._writes.add(files.Unwritten.of(held, layers))

    def free_device(self) -> bool:
        """Moves the least recently used prompt's sketch off the device. False if none is there."""
        self._ram.catalog.mend()
        return self._ram.free_device()

    def push_out(self) -> bool:
        """Frees some RAM, as a rule the least recently used prompt's. False if none is kept."""
        self._ram.catalog.mend()
        return self._ram.push_out()

    def park(
        self, snapshots: Mapping[int, Snapshot], checkpoints: Mapping[int, Checkpoint] | None
    ) -> Parked:
        """Moves a running sequence to the disk, in the folder or in a temporary one."""
        parts = dict(snapshots), None if checkpoints is None else dict(checkpoints)
        folder = self._disk.folder.current if self._disk else None
        return Parked(parts, self._destinations(), folder, self._background)

    def tend(self) -> None:
        """Frees what finished work held, and gives its warnings."""
        self._background.tend()
        while self._disk and self._disk.complaints:
            warnings.warn(self._disk.complaints.popleft(), stacklevel=2)

    def flush(self) -> None:
        """Waits until what has been kept so far is in the folder. Any thread may call it."""
        self._background.flush()

    def clear(self) -> None:
        """Forgets every prompt, in RAM and on disk. It raises if it cannot."""
        if self._writes:
            self._writes.cancel()
        self.close()
        if self._disk:
            self._disk.clear()

    def close(self) -> None:
        """Finishes the writes and frees the memory. The folder stays."""
        self._ram.clear()
        self.flush()
        self.tend()

    def _open(self, folder: StrPath, limit: int) -> None:
        if (getattr(self._model, "tp_size", None) or 1) > 1:
            raise ValueError(
                "tensor-parallel ranks could resume at unequal lengths; "
                f"omit {setting('reuse_dir')}"
            )
        self._disk = DiskTier(Folder(folder), limit)
        self._writes = Writes(self._disk, self._background)
        with self._unless_unreadable():
            self._disk.follow()
        if self.disk_bytes > limit:
            self._writes.trim()
        self.tend()

    def _look_up(self, scope: Scope, tokens: np.ndarray, stateful: bool) -> Steps[Found]:
        if self._device != self._model.device:  # the model has moved, and snapshots cannot follow
            self._device = self._model.device
            self._ram.clear()
        found, on_disk = None, 0
        with self._unless_unreadable():
            checked, on_disk = yield from self._fetched(scope, tokens)
            # RAM may have gained the same prompt meanwhile.
            if checked and is_worth_loading(checked.length, self._reach(scope, tokens)):
                found = yield from self._loaded(scope, tokens[: checked.length], checked)
        found = found or (yield from with_memory(partial(self._held, scope, tokens)))
        match = self._match(scope, tokens)
        shared = max(match.shared if match else 0, on_disk)
        marks = checkpoint_marks(len(tokens), found.length, shared) if stateful else []
        return replace(found, shared=shared, marks=marks)

    def _match(self, scope: Scope, tokens: np.ndarray) -> Match[Held] | None:
        self._ram.catalog.mend()
        return self._ram.catalog.index.find(scope, tokens)

    def _reach(self, scope: Scope, tokens: np.ndarray) -> int:
        return match.reach if (match := self._match(scope, tokens)) else 0

    def _held(self, scope: Scope, tokens: np.ndarray) -> Found:
        if not (match := self._match(scope, tokens)) or not match.reach:
            return Found()
        self._ram.spare(match.prefix)
        snapshots = {
            index: layer.cut(match.reach)
            if isinstance(layer, Snapshot)
            else layer.restored(self._layer_options[index], match.reach)
            for index, layer in match.prefix.layers.items()
        }
        holder = match.holder
        checkpoint = holder.checkpoints[match.reach] if holder and holder.checkpoints else {}
        return Found(match.reach, snapshots, checkpoint)

    def _fetched(self, scope: Scope, tokens: np.ndarray) -> Steps[tuple[_Checked | None, int]]:
        """As `DiskTier.fetch`."""
        if not (self._disk and self._writes):
            return None, 0
        disk, options, held = self._disk, self._layer_options, self._reach(scope, tokens)
        unwritten, patience = self._writes.worth_waiting_for(scope, tokens, held)

        def fetch() -> tuple[_Checked | None, int]:
            wait(unwritten, patience)
            return disk.fetch(scope, tokens, held, partial(_checked, options))

        fetched = yield from result_of(self._background.start(fetch))
        self.tend()
        return fetched

    def _loaded(self, scope: Scope, tokens: np.ndarray, checked: _Checked) -> Steps[Found]:
        """Holds it for other requests too."""
        length, layers, checkpoint = checked
        whole = yield from loaded(layers, self._destinations(), self._background)
        cut = yield from with_memory(lambda: {i: each.cut(length) for i, each in whole.items()})
        with _unless_memory_is_short():
            checkpoints = None if checkpoint is None else {length: checkpoint}
            self._hold(Prefix(scope, tokens.astype(np.int32), checkpoints), cut)
        return Found(length, cut, checkpoint or {})

    def _hold(self, prefix: Prefix, snapshots: Mapping[int, Snapshot]) -> Prefix:
        """Returns the sequence with the earlier checkpoints that it inherits."""
        if not self._ram.limit:
            return prefix
        self._ram.catalog.mend()
        layers = {index: snapshot.in_ram() for index, snapshot in snapshots.items()}
        if prefix.checkpoints is not None:
            own = Held(prefix.scope, prefix.tokens, prefix.checkpoints, layers)
            prefix = replace(prefix, checkpoints=self._ram.catalog.index.checkpoints_for(own))
        self._ram.add(Held(prefix.scope, prefix.tokens, prefix.checkpoints, layers))
        return prefix

    @contextmanager
    def _unless_unreadable(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:  # the request can do without
            assert self._disk is not None
            folder = self._disk.folder.path
            warnings.warn(f"could not read earlier prompts in {folder}: {error}", stacklevel=2)

    def _destinations(self) -> dict[int, Destination]:
        devices, layers = layer_devices(self._model), self._layer_options.items()
        return {i: Destination(own, devices.get(i, self._model.device)) for i, own in layers}

    @cached_property
    def _layer_options(self) -> dict[int, Options]:
        """Of the streamed layers. One with the model's own indexer has no selector."""
        cache = StreamingCache(self._model, **asdict(self._options))
        return {index: cache.contents.layers[index].options for index in cache.streams}


def _checked(options: Mapping[int, Options], match: Match[files.Stored]) -> _Checked:
    layers = files.read_layers(match.prefix, match.reach, options)
    checkpoint = files.read_checkpoint(match.holder, match.reach) if match.holder else None
    return _Checked(match.reach, layers, checkpoint)


@contextmanager
def _unless_memory_is_short() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the answer is worth more
        if not is_out_of_memory(error):
            raise
        warnings.warn(f"this prompt is not kept: {error}", stacklevel=2)
