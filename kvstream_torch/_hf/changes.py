"""Copies of a layer's state, so that a change to several layers can be taken back."""

from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any

from torch import Tensor

Step = Callable[[], object]  # harmless if it runs twice
State = dict[str, Any]
# What transformers' recurrent layers write in place. All other tensors are replaced instead.
_WRITTEN = ("conv_states", "recurrent_states", "cumulative_length_linear")


def detached(state: State) -> State:
    """A layer's attributes, safe from what its methods do next. Large tensors are shared."""
    state = state.copy()
    for name, value in state.items():
        if name in _WRITTEN:
            state[name] = _cloned(value)
        elif isinstance(value, dict):
            state[name] = value = copy(value)
            value.update({key: part[:] for key, part in value.items() if isinstance(part, list)})
    return state


def _cloned(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _cloned(part) for key, part in value.items()}
    return value.clone() if isinstance(value, Tensor) else value


def put_back(layer: Any, state: State) -> Step:
    return partial(setattr, layer, "__dict__", state)
