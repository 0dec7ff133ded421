"""The names of the caches that a benchmark compares."""

from collections.abc import Collection
from dataclasses import asdict
from typing import NamedTuple

import torch

from ..._base.options import Options, parse_choice

OURS = "kvstream"
PEERS = ("static", "dynamic", "quantized", "offloaded")
_COMPILED = "+compiled"


class Entrant(NamedTuple):
    name: str
    kind: str  # OURS, or a peer
    options: Options  # for ours
    compiled: bool = False  # decodes as one graph


def parse_entrants(names: str, options: Options, peers: Collection[str]) -> list[Entrant]:
    """From text such as 'kvstream,kvstream:lrfu:budget=2k,dynamic,static+compiled'."""
    entrants = []
    for name in dict.fromkeys(name.strip() for name in names.lower().split(",")):
        kind, *changes = name.removesuffix(_COMPILED).split(":")
        parse_choice("each of --caches", kind, (OURS, *peers))
        if changes and kind != OURS:
            raise ValueError(f"{kind} takes no options; leave out what follows its colon")
        compiled = name.endswith(_COMPILED)
        if compiled and ("static" not in peers or kind not in (OURS, "static")):
            raise ValueError(f"{name}: only a model with kvstream or static can be compiled")
        entrants.append(Entrant(name, kind, changed(options, changes), compiled))
    return entrants


def forget_graphs(entrants: Collection[Entrant]) -> None:
    """Each cache and context compiles anew, and PyTorch allows a function only eight versions."""
    if any(entrant.compiled for entrant in entrants):
        torch.compiler.reset()


def changed(options: Options, changes: Collection[str]) -> Options:
    """Each change is NAME=VALUE, or the name of an eviction policy."""
    pairs = (change.split("=", 1) if "=" in change else ("evict", change) for change in changes)
    return Options.parse(**asdict(options) | {name: value for name, value in pairs})
