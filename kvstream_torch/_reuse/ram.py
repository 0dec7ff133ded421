"""Finished prompts in memory, sharing their pages."""

import warnings
import weakref
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from .._hf.states import state_bytes
from .._stream.snapshot import Snapshot
from .catalog import Blocks, Catalog
from .offload import Offloaded
from .prefix import Prefix


@dataclass(eq=False)
class Held(Prefix):
    layers: Mapping[int, Snapshot | Offloaded]


class RamTier:
    """A snapshot's sketches stay on its device. Past `device_limit`, sequences are offloaded."""

    def __init__(self, limit: int, device_limit: int) -> None:
        self.limit, self.device_limit = limit, device_limit
        self.catalog: Catalog[Held] = Catalog()  # the least recently used first
        # In that order too, those that are not offloaded. One leaves when the catalog drops it.
        self._on_device: weakref.WeakKeyDictionary[Held, None] = weakref.WeakKeyDictionary()

    def add(self, new: Held) -> None:
        """A new sequence holds all that its request reused, so only adding counts as a use."""
        catalog = self.catalog
        if same := catalog.index.covering(new):
            catalog.blocks[same] = catalog.blocks.pop(same)
            if same in self._on_device:
                self._on_device[same] = self._on_device.pop(same)
            return
        blocks = _blocks(new)
        if (size := sum(size for size, _ in blocks.values())) > self.limit:
            warnings.warn(
                f"a sequence of {len(new.tokens)} tokens takes {size / 2**20:.1f} MiB, more than "
                "reuse_ram, so it is not kept in RAM; raise reuse_ram, or use format='q4'",
                stacklevel=2,
            )
            return
        for old in catalog.index.continued_by(new):
            catalog.remove(old)
        self._on_device[new] = None
        catalog.put(new, blocks)
        self._evict()
        self.free_device(new, len(new.tokens))

    def free_device(self, in_use: Held | None, tokens: int) -> None:
        """Keeps to the device's limit. Unless that is 0, these first tokens of one sequence do not
        count: a request that is starting or has just ended holds their sketches in any case."""
        catalog, limit = self.catalog, self.device_limit
        if catalog.device_bytes <= limit:
            return
        if limit and in_use in catalog.blocks:
            on_device = sum(size for _, size in catalog.blocks[in_use].values())
            limit += on_device * tokens // len(in_use.tokens)
        for held in sorted(self._on_device, key=lambda held: held is in_use):
            if catalog.device_bytes > limit and held in catalog.blocks:
                self._offload(held)
                del self._on_device[held]
        self._evict()

    def clear(self) -> None:
        self.catalog = Catalog()

    def _offload(self, held: Held) -> None:
        live = {index: each for index, each in held.layers.items() if isinstance(each, Snapshot)}
        if not live:
            return
        try:
            held.layers = {index: Offloaded(snapshot) for index, snapshot in live.items()}
        except MemoryError as error:
            warnings.warn(f"an earlier prompt is dropped: {error}; lower reuse_ram", stacklevel=2)
            self.catalog.remove(held)
        else:
            self.catalog.put(held, _blocks(held))

    def _evict(self) -> None:
        while self.catalog.bytes > self.limit:
            self.catalog.remove(next(iter(self.catalog.blocks)))


def _blocks(held: Held) -> Blocks:
    blocks: dict[object, tuple[int, int]] = {held: (2 * held.tokens.nbytes, 0)}  # and the index's
    for layer in held.layers.values():
        apart = isinstance(layer, Snapshot) and has_own_memory(layer.device)
        for block, (ram, device) in layer.blocks().items():
            blocks[block] = ram + device, device if apart else 0
    for state in (held.checkpoints or {}).values():
        blocks[id(state)] = state_bytes(state), 0
    return blocks


def has_own_memory(device: torch.device) -> bool:
    return device.type != "cpu"
