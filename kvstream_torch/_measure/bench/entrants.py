"""The names of the caches that a benchmark compares."""

from collections.abc import Collection, Mapping
from dataclasses import asdict
from typing import Any, NamedTuple

import torch

from ..._base.options import Options, parse_choice

OURS = "kvstream"
PEERS = ("static", "dynamic", "quantized", "offloaded")
_COMPILED = "+compiled"


class Entrant(NamedTuple):
    name: str
    kind: str  # OURS, or a peer
    given: Mapping[str, Any] = {}  # our options, as far as the user has named them
    compiled: bool = False  # a peer that decodes as one graph

    @property
    def options(self) -> Options:
        return Options.parse(**self.given)

    @property
    def floor(self) -> "Entrant":
        """The one whose token with no context this one's is set against."""
        kind = OURS if self.kind == OURS else "static" if self.compiled else "dynamic"
        return Entrant(f"empty {kind}", kind, compiled=self.compiled)


def parse_entrants(names: str, given: Mapping[str, Any], peers: Collection[str]) -> list[Entrant]:
    """From text such as 'kvstream,kvstream:lrfu:budget=2k,dynamic,static+compiled'."""
    entrants = []
    for name in dict.fromkeys(name.strip() for name in names.lower().split(",")):
        kind, *changes = name.removesuffix(_COMPILED).split(":")
        parse_choice("each of --caches", kind, (OURS, *peers))
        if changes and kind != OURS:
            raise ValueError(f"{kind} takes no options; leave out what follows its colon")
        compiled = name.endswith(_COMPILED)
        if compiled and kind != "static":
            raise ValueError(
                f"{name}: only static can be compiled, and {OURS} replays its own graph on a GPU; "
                f"leave out {_COMPILED}"
            )
        entrants.append(Entrant(name, kind, {**given, **_named(changes)}, compiled))
        Options.parse(**entrants[-1].given)  # refuses a wrong one now
    return entrants


def forget_graphs(entrants: Collection[Entrant]) -> None:
    """Each cache and context compiles anew, and PyTorch allows a function only eight versions."""
    if any(entrant.compiled for entrant in entrants):
        torch.compiler.reset()


def changed(options: Options, changes: Collection[str]) -> Options:
    return Options.parse(**asdict(options) | _named(changes))


def _named(changes: Collection[str]) -> dict[str, str]:
    """Each change is NAME=VALUE, or the name of an eviction policy."""
    pairs = (change.split("=", 1) if "=" in change else ("evict", change) for change in changes)
    return {name: value for name, value in pairs}
