"""Finished prompts in memory, sharing their pages."""

import warnings
import weakref
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .._base.advice import setting, shown_bytes
from .._base.ram import counted, is_out_of_memory
from .._hf.states import state_bytes
from .._stream.snapshot import Snapshot
from .catalog import Blocks, Catalog
from .offload import Offloaded
from .prefix import USUAL_CHECKPOINTS, Prefix, fewer_checkpoints


@dataclass(eq=False)
class Held(Prefix):
    layers: Mapping[int, Snapshot | Offloaded]


class RamTier:
    """A snapshot's sketches stay on its device. Past `device_limit`, sequences are offloaded."""

    def __init__(self, limit: int, device_limit: int) -> None:
        self.limit, self.device_limit = limit, device_limit
        self.clear()

    def clear(self) -> None:
        self.catalog: Catalog[Held] = Catalog()  # the least recently used first
        # In that order too, those that hold something on the device.
        self._on_device: weakref.WeakKeyDictionary[Held, None] = weakref.WeakKeyDictionary()

    def add(self, new: Held) -> None:
        """A new sequence holds all that its request reused, so only adding counts as a use."""
        catalog = self.catalog
        if same := catalog.index.covering(new):
            catalog.blocks[same] = catalog.blocks.pop(same)
            return self.spare(same)
        while (size := _total(blocks := _blocks(new))[0]) > self.limit:
            if len(fewer := fewer_checkpoints(new.checkpoints or {})) == len(new.checkpoints or {}):
                return warnings.warn(
                    f"a sequence of {len(new.tokens)} tokens takes {shown_bytes(size)}, so it is "
                    f"not kept in RAM; raise {setting('reuse_ram')}",
                    stacklevel=2,
                )
            new.checkpoints = fewer
        tree_map_only(Tensor, counted, new.checkpoints)
        for old in catalog.index.continued_by(new):
            catalog.remove(old)
        catalog.put(new, blocks)
        if (on_device := _total(blocks)[1]) > self.device_limit:  # so the others need not make way
            self._offload(new)
        elif on_device:
            self._on_device[new] = None
        self._evict()
        while catalog.device_bytes > self.device_limit and self.free_device():
            pass

    def spare(self, held: Held) -> None:
        """Makes it the last to leave the device, where a running request shares its sketch."""
        if held in self._on_device:
            self._on_device[held] = self._on_device.pop(held)

    def free_device(self) -> bool:
        """Offloads the least recently used sequence that is on the device, if there is one."""
        held = next((each for each in self._on_device if each in self.catalog.blocks), None)
        if held:
            self._offload(held)
            del self._on_device[held]
            self._evict()
        return held is not None

    def push_out(self) -> bool:
        """Frees spare checkpoints, or else the least recently used sequence, if there is one."""
        catalog = self.catalog
        if not catalog.blocks:
            return False
        most = max(catalog.blocks, key=lambda held: len(held.checkpoints or ()))
        if most.checkpoints and len(most.checkpoints) > USUAL_CHECKPOINTS:
            catalog.set_checkpoints(most, fewer_checkpoints(most.checkpoints))
            catalog.put(most, _blocks(most))
        else:
            catalog.remove(next(iter(catalog.blocks)))
        return True

    def _offload(self, held: Held) -> None:
        try:
            held.layers = {
                index: Offloaded(layer) if isinstance(layer, Snapshot) else layer
                for index, layer in held.layers.items()
            }
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            self.catalog.remove(held)
            warnings.warn(
                "a kept prompt is dropped, since it must leave the device and RAM has no room for "
                f"the move; raise {setting('reuse_device')} or {setting('ram')}",
                stacklevel=2,
            )
        else:
            self.catalog.put(held, _blocks(held))

    def _evict(self) -> None:
        while self.catalog.bytes > self.limit:
            self.push_out()


def _blocks(held: Held) -> Blocks:
    blocks: dict[object, tuple[int, int]] = {held: (2 * held.tokens.nbytes, 0)}  # and the index's
    for layer in held.layers.values():
        apart = isinstance(layer, Snapshot) and has_own_memory(layer.device)
        for block, (ram, device) in layer.blocks().items():
            blocks[block] = ram + device, device if apart else 0
    for state in (held.checkpoints or {}).values():
        blocks[id(state)] = state_bytes(state), 0
    return blocks


def _total(blocks: Blocks) -> tuple[int, int]:
    return sum(size for size, _ in blocks.values()), sum(size for _, size in blocks.values())


def has_own_memory(device: torch.device) -> bool:
    return device.type != "cpu"
