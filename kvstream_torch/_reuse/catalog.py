"""What one tier keeps: its sequences, an index of them, and the bytes that they take together."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, Generic

from .index import PrefixIndex
from .prefix import AnyPrefix

# A block is a piece of memory or a file, which sequences may share. Each has its bytes, and how
# many of those are on an accelerator.
Blocks = Mapping[Any, tuple[int, int]]


class Catalog(Generic[AnyPrefix]):
    def __init__(self) -> None:
        self.blocks: dict[AnyPrefix, Blocks] = {}  # in the order of adding
        self._unfinished = True
        self.mend()

    def mend(self) -> None:
        """Works everything out again from `blocks`, if Ctrl-C has stopped a change halfway."""
        if self._unfinished:
            self.index: PrefixIndex[AnyPrefix] = PrefixIndex()
            self.users: Counter[Any] = Counter()
            self.bytes = self.device_bytes = 0
            self._sizes: dict[Any, tuple[int, int]] = {}
            for prefix, blocks in self.blocks.items():
                self.index.add(prefix)
                self._count(blocks)
            self._unfinished = False

    def put(self, prefix: AnyPrefix, blocks: Blocks) -> None:
        """Adds a sequence, or changes its blocks."""
        self._unfinished = True
        earlier, self.blocks[prefix] = self.blocks.get(prefix), blocks
        self._count(blocks)
        if earlier is None:
            self.index.add(prefix)
        else:
            self._discount(earlier)
        self._unfinished = False

    def set_checkpoints(self, prefix: AnyPrefix, checkpoints: dict[int, Any]) -> None:
        """Follow it with `put`, for the blocks."""
        self._unfinished = True
        self.index.remove(prefix)
        prefix.checkpoints = checkpoints
        self.index.add(prefix)
        self._unfinished = False

    def remove(self, prefix: AnyPrefix) -> list[Any]:
        """Returns the blocks that no other sequence uses."""
        self._unfinished = True
        freed = self._discount(self.blocks.pop(prefix))
        self.index.remove(prefix)
        self._unfinished = False
        return freed

    def _count(self, blocks: Blocks) -> None:
        for block in blocks:
            if block not in self._sizes:
                size, on_device = self._sizes[block] = blocks[block]
                self.bytes, self.device_bytes = self.bytes + size, self.device_bytes + on_device
        self.users.update(blocks.keys())

    def _discount(self, blocks: Blocks) -> list[Any]:
        freed = []
        for block in blocks:
            self.users[block] -= 1
            if not self.users[block]:
                del self.users[block]
                size, on_device = self._sizes.pop(block)
                self.bytes, self.device_bytes = self.bytes - size, self.device_bytes - on_device
                freed.append(block)
        return freed
