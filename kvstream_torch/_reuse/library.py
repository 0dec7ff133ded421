"""All that has been read, in RAM and on disk: finding a prompt's longest prefix, and keeping it."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from .._base.files import StrPath
from .._base.options import REUSE_DEVICE, Affects, Options, parse_bytes
from .._hf.cache import StreamingCache
from .._hf.identity import ModelState
from .._hf.support import layer_devices
from .._stream.snapshot import Snapshot, imported
from . import files
from .disk import DiskTier
from .folder import Folder
from .index import Match
from .prefix import Checkpoint, Prefix, checkpoint_marks
from .ram import Held, RamTier
from .scope import Scope, Scopes, serves_as_in_0_2


@dataclass(frozen=True)
class Found:
    """Where a prompt resumes, and from what."""

    length: int = 0
    snapshots: dict[int, Snapshot] = field(default_factory=dict)  # by layer, cut to `length`
    checkpoint: Checkpoint = field(default_factory=dict)  # at `length`. Copy it, never change it
    shared: int = 0  # the most leading tokens that any kept sequence has in common with the prompt
    marks: list[int] = field(default_factory=list)  # later lengths at which to take a checkpoint


class Library:
    """It serves one model under one set of options, and one thread at a time."""

    def __init__(
        self,
        model: Any,
        options: Options,
        ram: int | str = "4g",
        device: int | str = REUSE_DEVICE,
        folder: StrPath | None = None,
        disk: int | str = "32g",
    ) -> None:
        self._model, self._options, self._device = model, options, model.device
        self._ram = RamTier(parse_bytes("reuse_ram", ram), parse_bytes("reuse_device", device))
        limit = parse_bytes("reuse_disk", disk)
        if folder is not None and (getattr(model, "tp_size", None) or 1) > 1:
            raise ValueError(
                "tensor-parallel ranks could resume at unequal lengths; omit reuse_dir"
            )
        self._disk = None if folder is None else DiskTier(Folder(folder), limit)
        self.keeps = bool(self._ram.limit or (self._disk and limit))
        self._scopes = Scopes(model, options) if self.keeps else None  # a pass over the weights

    @property
    def ram_bytes(self) -> int:
        """With `device_bytes` among them."""
        return self._ram.catalog.bytes

    @property
    def device_bytes(self) -> int:
        return self._ram.catalog.device_bytes

    @property
    def disk_bytes(self) -> int:
        """As of the last request."""
        return self._disk.catalog.bytes if self._disk else 0

    def accepts(self, options: Options) -> bool:
        """Whether a cache that ran under these options may be kept. One that release 0.2 saved
        under its defaults is as good as its prompt folders."""
        made, wanted = (each.affecting(Affects.OUTPUT) for each in (options, self._options))
        return serves_as_in_0_2(made, wanted)

    def scope(self, state: ModelState, regime: str, token_types: bool = False) -> Scope | None:
        """None where a request must neither resume nor be kept. `regime` names its rotation."""
        if self._scopes is None or state.adapters_vary or state.altered:
            return None
        if state.has_dropout:
            warnings.warn(
                "prompts are not reused while the model is in train mode, since dropout makes its "
                "keys random; call model.eval()",
                stacklevel=2,
            )
            return None
        return self._scopes.of(state, regime, token_types)

    def find(self, scope: Scope, tokens: np.ndarray, stateful: bool = False) -> Found:
        """The longest prefix of `tokens` that need not be read. `stateful` asks for `marks`."""
        if self._device != self._model.device:  # the model has moved, and snapshots cannot follow
            self._device = self._model.device
            self.release()
        self._ram.catalog.mend()
        match = self._ram.catalog.index.find(scope, tokens)
        reach, shared = (match.reach, match.shared) if match else (0, 0)
        read = None
        if self._disk:
            read, also = self._disk.fetch(scope, tokens, reach, self._read)
            shared = max(shared, also)
        found = Found()
        if read:
            self._ram.free_device(None, 0)
            reach, layers, checkpoint = read
            found = self._loaded(scope, tokens[:reach], layers, checkpoint)
        else:
            self._ram.free_device(match.prefix if match else None, reach)
            if match and reach:
                found = self._held(match)
        marks = checkpoint_marks(len(tokens), found.length, shared) if stateful else []
        return replace(found, shared=shared, marks=marks)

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
            if self._disk:
                self._disk.add(held, layers)

    def clear(self) -> None:
        """Forgets every prompt, in RAM and on disk. The weights will be read anew too."""
        self.release()
        if self._scopes:
            self._scopes.clear()
        if self._disk:
            self._disk.clear()

    def release(self) -> None:
        """Frees the memory. The folder stays."""
        self._ram.clear()

    def _hold(self, prefix: Prefix, snapshots: Mapping[int, Snapshot]) -> Prefix:
        """Returns the sequence with the earlier checkpoints that it inherits."""
        if not self._ram.limit:
            return prefix
        self._ram.catalog.mend()
        layers = {index: snapshot.in_ram() for index, snapshot in snapshots.items()}
        held = Held(prefix.scope, prefix.tokens, prefix.checkpoints, layers)
        if held.checkpoints is not None:
            held.checkpoints = self._ram.catalog.index.checkpoints_for(held)
        self._ram.add(held)
        return held

    def _held(self, match: Match[Held]) -> Found:
        layers, holder = match.prefix.layers.items(), match.holder
        snapshots = {
            index: layer.cut(match.reach)
            if isinstance(layer, Snapshot)
            else layer.restored(self._layer_options[index], match.reach)
            for index, layer in layers
        }
        checkpoint = holder.checkpoints[match.reach] if holder and holder.checkpoints else {}
        return Found(match.reach, snapshots, checkpoint)

    def _read(self, match: Match[files.Stored]) -> tuple[int, dict[int, Any], Checkpoint | None]:
        layers = files.read_layers(match.prefix, match.reach, self._layer_options)
        checkpoint = files.read_checkpoint(match.holder, match.reach) if match.holder else None
        return match.reach, layers, checkpoint

    def _loaded(
        self,
        scope: Scope,
        tokens: np.ndarray,
        layers: dict[int, Any],
        checkpoint: Checkpoint | None,
    ) -> Found:
        """Builds what has been read from disk, and holds it for other requests. If this fails, the
        files are not to blame."""
        devices, snapshots, length = layer_devices(self._model), {}, len(tokens)
        for index, (data, pieces) in layers.items():
            options, device = self._layer_options[index], devices.get(index, self._device)
            snapshots[index] = imported(data, options, device, pieces=pieces).cut(length)
        with _unless_memory_is_short():
            checkpoints = None if checkpoint is None else {length: checkpoint}
            self._hold(Prefix(scope, tokens.astype(np.int32), checkpoints), snapshots)
        return Found(length, snapshots, checkpoint or {})

    @cached_property
    def _layer_options(self) -> dict[int, Options]:
        """Of the streamed layers. One with the model's own indexer has no selector."""
        cache = StreamingCache(self._model, **asdict(self._options))
        return {index: cache.contents.layers[index].options for index in cache.streams}


@contextmanager
def _unless_memory_is_short() -> Iterator[None]:
    try:
        yield
    except (MemoryError, torch.OutOfMemoryError) as error:  # the answer is worth more
        warnings.warn(f"this prompt is not kept: {error}; lower reuse_ram", stacklevel=2)
