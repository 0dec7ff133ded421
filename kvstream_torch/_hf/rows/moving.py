"""Moving sequences between the engine's rows and a StreamingCache. They share their pages."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..contents import Contents
from ..identity import ModelState
from ..states import State
from .base import Resumption


def fill(
    contents: Contents,
    rows: Sequence[Resumption],
    ids: Tensor,
    made_by: tuple[ModelState, str],
    real: Tensor | None = None,
) -> None:
    """Makes a cache hold ids [rows, length]. `real` is like them, and False for padding, which
    sliding and recurrent layers allow only on the left. `made_by` is as in `Contents.resume`."""
    checkpoint = {
        index: _joined([row.checkpoint[index] for row in rows], ids.shape[1])
        for index in rows[0].checkpoint
    }
    contents.resume(ids, [row.cut_snapshots() for row in rows], checkpoint, made_by, real)


def resumption_of(contents: Contents) -> Resumption:
    """All that a cache of one unpadded sequence holds."""
    if not contents.length:
        return Resumption()
    return Resumption(contents.length, contents.snapshots()[0], contents.checkpoint())


def _joined(states: Sequence[State], length: int) -> State:
    """One layer's state for a batch whose rows end together."""
    joined: dict[str, Any] = dict(states[0])
    if len(states) > 1:
        for name in joined.keys() & {"conv_states", "recurrent_states"}:
            joined[name] = {
                number: None if first is None else torch.cat([s[name][number] for s in states])
                for number, first in joined[name].items()
            }
    if window := joined.get("sliding_window"):
        cells, joined["cumulative_length"] = min(window - 1, length), length
        for name in ("keys", "values"):
            parts = (state[name] for state in states)
            joined[name] = torch.cat([pad(x, (0, 0, cells - x.shape[2], 0)) for x in parts])
    return joined
