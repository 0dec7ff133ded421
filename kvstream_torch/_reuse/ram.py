"""Finished prompts in RAM, sharing their pages."""

import warnings

from .prefix import Held, thinned


class RamTier:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.prefixes: list[Held] = []  # the least recently used first
        self.bytes = 0

    def add(self, new: Held) -> None:
        """A new prefix holds all that its request reused, so only adding counts as a use."""
        if not self.limit:
            return
        new = self._with_earlier_checkpoints(new)
        new = next((old for old in self.prefixes if old.covers(new)), new)
        if (size := sum(new.blocks.values())) > self.limit:
            warnings.warn(
                f"a sequence of {len(new.tokens)} tokens takes {size / 2**20:.1f} MiB, more than "
                "reuse_ram, so it is not kept in RAM; raise reuse_ram, or use format='q4'",
                stacklevel=2,
            )
            return
        kept, counted = [new], set(new.blocks)
        for old in reversed(self.prefixes):
            if new.continues(old):
                continue
            more = sum(old.blocks[block] for block in old.blocks.keys() - counted)
            if size + more > self.limit:
                break
            kept.append(old)
            counted.update(old.blocks)
            size += more
        self.prefixes, self.bytes = kept[::-1], size

    def clear(self) -> None:
        self.prefixes, self.bytes = [], 0

    def _with_earlier_checkpoints(self, new: Held) -> Held:
        if new.stops is None:
            return new
        known = dict(new.checkpoints)
        for old in self.prefixes:
            shared = old.shared(new.scope, new.tokens)
            known |= {stop: state for stop, state in old.checkpoints.items() if stop <= shared}
        stops = thinned(known)
        return Held(new.scope, new.tokens, stops, new.streams, {n: known[n] for n in stops})
