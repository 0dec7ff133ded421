"""Bringing a sequence from a file into memory, so that only a background thread reads the file."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch

from .._base.options import Options
from .._saving.layers import Piece, SequenceData
from .._stream.snapshot import Import, Snapshot
from .background import Background, Steps, result_of, with_memory

FiledLayers = dict[int, tuple[SequenceData, Iterable[Piece]]]  # their pages may still be on disk


class Destination(NamedTuple):
    """Where a streamed layer runs."""

    options: Options
    device: torch.device


def loaded(
    layers: FiledLayers, destinations: Mapping[int, Destination], background: Background
) -> Steps[dict[int, Snapshot]]:
    def allocate() -> dict[int, Import]:
        return {index: Import(data, *destinations[index]) for index, (data, _) in layers.items()}

    def fill() -> None:
        for index, (_, pieces) in layers.items():
            imports[index].fill(pieces)

    def finish() -> dict[int, Snapshot]:
        return {index: each.snapshot() for index, each in imports.items()}

    imports = yield from with_memory(allocate)
    yield from result_of(background.start(fill))
    background.tend()
    return (yield from with_memory(finish))
