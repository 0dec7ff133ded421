"""A recurrent layer for many sequences. Its state lies in slabs, with a place for each row."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import LinearAttentionLayer

from ..delta_rule import overwritable
from .call import RowCall

DRAFT_TOKENS = 8  # in one pass, over all rows: each needs a copy of its row's state
_KINDS = ("conv_states", "recurrent_states")
_FORM = (
    "conv_kernel_size",
    "is_conv_states_initialized",
    "is_recurrent_states_initialized",
    "has_previous_state",
    "dtype",
    "device",
)

Key = tuple[str, int]  # a kind of state, and its number in the layer


class SlabLayer(LinearAttentionLayer):
    """The model updates state in place, so what it is shown depends on the call:

    - for one token a row, views of the slabs. Nothing is copied, and a failure spoils those rows.
    - for a chunk, a copy of the row's state, which `commit` stores.
    - for drafts, views too, but the state after each token goes to a record. `accepted` picks one.

    A sequence starts from zeros, which is what a model assumes where it has no state.
    """

    call: RowCall
    conv_states: dict[int, Any]
    recurrent_states: dict[int, Any]
    slabs: dict[Key, Tensor] = {}  # noqa: RUF012 (it is replaced, never changed)

    def allocate(self, rows: int, longest: int | None) -> None:
        """After a chunk, which has shown the shapes."""
        like = self.slabs or self._shown()
        self.slabs = {key: t.new_zeros(rows, *t.shape[1:]) for key, t in like.items()}
        self._records: dict[Key, Tensor] = {}
        self.conv_states, self.recurrent_states = (dict.fromkeys(getattr(self, k)) for k in _KINDS)

    def allocate_records(self) -> None:
        """A convolution's state is its latest inputs, so its record is those and the draft's."""
        for key in self.slabs.keys() - self._records.keys():
            *shape, last = self.slabs[key].shape[1:]
            if key[0] == "conv_states":
                shape = [DRAFT_TOKENS // 2, *shape, last + DRAFT_TOKENS]
            else:
                shape = [DRAFT_TOKENS, *shape, last]
            self._records[key] = self.slabs[key].new_zeros(shape)

    def tensors(self) -> list[Tensor]:
        """Those whose first dimension is the place."""
        return list(self.slabs.values())

    def begin(self, call: RowCall) -> None:
        width = call.positions.shape[1]
        self.call, self.record_past = call, call.past is None and width > 1
        self.recurrent_states_to_keep = width * self.record_past
        for (kind, number), slab in self.slabs.items():
            own = slab[call.places] if width > 1 else overwritable(slab[call.places])
            getattr(self, kind)[number] = own if call.past is None else own.clone()

    def update_conv_state(self, inputs: Tensor, state_idx: int = 0, **kwargs: Any) -> Tensor:
        if not self.record_past:
            return super().update_conv_state(inputs, state_idx, **kwargs)
        joined = torch.cat([self.conv_states[state_idx], inputs], -1)
        self._records["conv_states", state_idx][: len(joined), ..., : joined.shape[-1]] = joined
        return joined

    def update_recurrent_state(self, states: Any, state_idx: int = 0, **kwargs: Any) -> Tensor:
        if not self.record_past:
            return super().update_recurrent_state(states, state_idx, **kwargs)
        rows, width = self.call.positions.shape
        if isinstance(states, Tensor) or len(states) != width:
            raise ValueError("its recurrent layers do not give their state after each token")
        record = self._records["recurrent_states", state_idx][: rows * width]
        torch.stack(states, 1, out=record.unflatten(0, (rows, width)))
        return states[-1]

    def accepted(self, place: int, width: int, count: int) -> list[tuple[Tensor, Tensor]]:
        """What to copy where, so that a row goes on from `count` tokens of the last draft."""
        copies = []
        for key, slab in self.slabs.items():
            if key[0] == "conv_states":
                source = self._records[key][place, ..., count : count + slab.shape[-1]]
            else:
                source = self._records[key][place * width + count - 1]
            copies.append((slab[place], source))
        return copies

    def commit(self) -> None:
        """Ends a chunk."""
        for (kind, number), slab in self.slabs.items():
            slab[self.call.places] = getattr(self, kind)[number]
            getattr(self, kind)[number] = None

    def check_in_place(self) -> None:
        """After a step."""
        for key, shown in self._shown().items():
            if shown.data_ptr() != self.slabs[key].data_ptr():
                raise ValueError("it replaces its recurrent state, and does not update it")

    def state(self, place: int, length: int) -> dict[str, Any]:
        """What the stock layer would hold."""
        state = {name: getattr(self, name) for name in _FORM}
        state |= {kind: dict.fromkeys(getattr(self, kind)) for kind in _KINDS}
        for (kind, number), slab in self.slabs.items():
            state[kind][number] = slab[place : place + 1]
        return state

    def load(self, place: int, length: int, state: dict[str, Any]) -> None:
        for (kind, number), slab in self.slabs.items():
            slab[place : place + 1].copy_(state[kind][number])

    def get_seq_length(self) -> Any:
        return self.call.length

    def _shown(self) -> dict[Key, Tensor]:
        held = {(kind, n): state for kind in _KINDS for n, state in getattr(self, kind).items()}
        return {key: state for key, state in held.items() if state is not None}
