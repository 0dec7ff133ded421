"""What a cache has been fed: the ids, how they were rotated, and what images did to positions."""

from copy import copy
from typing import Any

import torch
from torch import Tensor

from .._stream.commit import Change, assignment

_UNKNOWN = -1
_EXTRA_ROOM = 1024  # positions of room beyond those asked for


class History:
    """The layers own the length. Past it, and wherever no pass has written, ids are unknown.

    An id that came with other inputs, such as an image's placeholder, is held as -2 - id: it can
    show that a prompt differs, but not that it is the same.
    """

    def __init__(self, device: torch.device) -> None:
        # Even a model that rests on the meta device is fed real ids.
        device = torch.device("cpu") if device.type == "meta" else device
        self.ids = _blank(1, 1, device)  # [batch, room + 1]; a graph that overruns writes the last
        self.regime = ""  # of the rotary embedding, for the positions before `mixed_from`
        self.mixed_from: int | None = None
        # The model's `rope_deltas` [batch, 1], each with the position from which it holds.
        self.offsets: list[tuple[int, Tensor]] = []

    def __deepcopy__(self, memo: dict[int, Any]) -> "History":
        twin = copy(self)
        with torch.inference_mode(False):
            twin.ids = self.ids.clone()
        return twin

    @property
    def offset(self) -> Tensor | None:
        return self.offsets[-1][1] if self.offsets else None

    def fit(self, batch: int, length: int, device: torch.device) -> None:
        rows, room = self.ids.shape
        if rows != batch or room <= length or self.ids.device != device:
            ids = _blank(batch, max(room, length + length // 8 + _EXTRA_ROOM), device)
            if rows == batch:
                ids[:, : room - 1] = self.ids[:, :-1]
            self.ids = ids

    def record(self, start: int, ids: Tensor, alone: bool, regime: str) -> None:
        """`alone` says that the ids were the pass's only input."""
        batch, count = ids.shape
        self.fit(batch, start + count, self.ids.device if start else ids.device)
        self.ids[:, start : start + count] = ids if alone else -2 - ids
        if not start:
            self.regime, self.mixed_from = regime, None
        elif self.mixed_from is None and regime != self.regime:
            self.mixed_from = start

    def record_in_graph(self, end: Tensor, ids: Tensor, alone: bool) -> None:
        """Nothing grows here, so what there is no room for stays unknown."""
        if len(ids) == len(self.ids):
            device, last = self.ids.device, self.ids.shape[1] - 1
            positions = end.to(device) + torch.arange(-ids.shape[1], 0, device=device)
            marked = (ids if alone else -2 - ids).to(self.ids)
            self.ids.index_copy_(1, positions.clamp(0, last), marked)

    def record_offset(self, start: int, offset: Tensor | None) -> None:
        if offset is not None and offset is not self.offset:
            self.offsets = [*self.offsets, (start, offset)]

    def forget(self, start: int) -> None:
        self.ids[:, start:] = _UNKNOWN
        self.offsets = [entry for entry in self.offsets if entry[0] < start]
        if self.mixed_from is not None and self.mixed_from >= start:
            self.mixed_from = None

    def forget_ids(self) -> None:
        self.ids.fill_(_UNKNOWN)

    def reordering(self, rows: Tensor, batch: int) -> Change:
        def pick(tensor: Tensor) -> Tensor:  # `generate` makes offsets before it repeats rows
            return tensor[rows.to(tensor.device) * len(tensor) // batch]

        ids = pick(self.ids)
        if len(ids) != len(self.ids):
            ids = _blank(len(ids), ids.shape[1], ids.device).copy_(ids)
        return assignment(self, ids=ids, offsets=[(at, pick(own)) for at, own in self.offsets])

    def _read(self, length: int) -> Tensor:
        """A copy in RAM, [batch, length], negative where the id alone does not make the keys."""
        ids = self.ids[:, :-1][:, :length].cpu()
        return torch.cat([ids, ids.new_full((len(ids), length - ids.shape[1]), _UNKNOWN)], 1)

    def tokens(self, length: int) -> Tensor | None:
        known = length < self.ids.shape[1] and bool((self.ids[:, :length] >= 0).all())
        return self.ids[:, :length].to("cpu", copy=True) if known else None

    def reusable(self, length: int, regime: str) -> int:
        """How many leading positions follow from their ids under this regime."""
        if regime != self.regime:
            return 0
        return _leading(self._read(min(length, self.mixed_from or length)) >= 0)

    def agreement(self, ids: Tensor) -> int:
        """How many leading positions of ids [batch, n] are not known to differ from ours."""
        held = self._read(ids.shape[1])
        return _leading((held == _UNKNOWN) | (held.where(held >= 0, -2 - held) == ids.cpu()))

    def state(self, length: int) -> dict[str, Any]:
        return {
            "ids": self.ids[:, :-1][:, :length].to("cpu", torch.int32),
            "regime": self.regime,
            "mixed_from": self.mixed_from,
            "offsets": self.offsets,
        }

    def restore(self, state: dict[str, Any]) -> None:
        device = self.ids.device
        self.record(0, state["ids"].to(device), True, state["regime"])
        self.mixed_from = state["mixed_from"]
        self.offsets = [(start, offset.to(device, copy=True)) for start, offset in state["offsets"]]


def _blank(batch: int, room: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # or it could not be written outside that mode
        ids = torch.full((batch, room), _UNKNOWN, device=device)
    torch._dynamo.mark_static_address(ids)
    return ids


def _leading(holds: Tensor) -> int:
    """For how many leading columns every row holds."""
    return int(holds.all(0).cumprod(0).sum())
