"""How a change to transformers' own layers can be taken back."""

import warnings
from collections.abc import Iterator
from copy import copy
from functools import partial
from typing import Any

from torch import Tensor

from .._stream.commit import Change

State = dict[str, Any]
# transformers' layers write these tensors in place, so they must be cloned.
_WRITTEN = frozenset(("conv_states", "recurrent_states", "cumulative_length_linear"))
# They replace these, which can be large, so they are shared.
_REPLACED = frozenset(
    ("keys", "values", "_sliding_window_tensor", "indexer_keys", "recurrent_states_history")
) | {"compression_tails", "compression_history"}
# They write only past these tensors' last whole group, and the next pass writes that part again.
_APPENDED = frozenset(("compressed_states",))


class _Detached(dict[str, Any]):
    edits: list[tuple[str, Tensor, int]]  # torch's count for each shared tensor, when it was taken


def detached(state: State, deferred: bool = False) -> State:
    """A layer's attributes, safe from what its methods do next. The recurrent states are not
    copied if writing them is `deferred`."""
    safe = _Detached(state)
    safe.edits = []
    for name, value in state.items():
        is_replaced = name in _REPLACED or (deferred and name == "recurrent_states")
        if name in _WRITTEN and not is_replaced:
            safe[name] = _cloned(value)
        elif name in _APPENDED:
            safe[name] = _cloned(value, tensors=False)
        elif is_replaced:
            safe[name] = _cloned(value, tensors=False)
            safe.edits += [(name, t, t._version) for t in _tensors(value) if not t.is_inference()]
        elif isinstance(value, dict | list | Tensor):
            if next(_tensors(value), None) is not None:
                warnings.warn(
                    f"kvstream does not know a cache layer's {name!r}, so it copies it before "
                    "every forward pass, which may be slow; upgrade kvstream-torch",
                    stacklevel=2,
                )
            safe[name] = _cloned(value)
    return safe


class DeferredStates:
    """New recurrent states, which stand in for the old ones until a pass ends. So no copy is needed
    to undo the pass."""

    def __init__(self, layers: list[Any]) -> None:
        self._layers = layers
        self._old: dict[tuple[int, int], Tensor] = {}  # by layer, and number within it

    def takes(self, layer: int, number: int) -> bool:
        return getattr(self._layers[layer], "recurrent_states", {}).get(number) is not None

    def replace(self, layer: int, number: int, new: Tensor | list[Tensor]) -> Tensor:
        states = self._layers[layer].recurrent_states
        old = self._old.setdefault((layer, number), states[number])
        states[number] = (new if isinstance(new, Tensor) else new[-1]).to(old).view_as(old)
        return states[number]

    def covers_all(self) -> bool:
        """Some models' kernels write the cache's own state, and hand in no new one."""
        return all(
            self._old.get((index, number), new).data_ptr() != new.data_ptr()
            for index, layer in enumerate(self._layers)
            for number, new in getattr(layer, "recurrent_states", {}).items()
            if new is not None
        )

    def writes(self) -> Iterator[Change]:
        """In place, as transformers would, since a graph may hold the address."""
        for (layer, number), old in self._old.items():
            states = self._layers[layer].recurrent_states
            yield partial(old.copy_, states[number])
            yield partial(states.__setitem__, number, old)


def put_back(layer: Any, state: State) -> Change:
    return partial(_put_back, layer, state)


def _put_back(layer: Any, state: State) -> None:
    for name, tensor, edits in getattr(state, "edits", ()):
        if tensor._version != edits:
            raise RuntimeError(
                f"this release of transformers writes a {type(layer).__name__}'s {name!r} in "
                "place, so the failed call cannot be undone; call cache.reset(), and upgrade "
                "kvstream-torch"
            )
    layer.__dict__ = dict(state)


def _cloned(value: Any, tensors: bool = True) -> Any:
    if isinstance(value, dict):
        clone = copy(value)  # it may be a defaultdict
        clone.update({key: _cloned(part, tensors) for key, part in value.items()})
        return clone
    if isinstance(value, list):
        return [_cloned(part, tensors) for part in value]
    return value.clone() if tensors and isinstance(value, Tensor) else value


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _tensors(part)
