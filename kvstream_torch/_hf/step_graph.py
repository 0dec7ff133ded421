"""One captured decoding step, which serves StreamingCaches one after another.

A CUDA graph holds addresses. So this keeps the buffers that it captured, and lends them to each
cache in turn; the sequences move in and out by sharing their pages.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..kernels.layout import round_up
from . import graphs
from .contents import Contents, Forward
from .forward import run_pass
from .identity import ModelState
from .layered import LayeredCache

_LEAST_ROOM = 8192  # positions, over all rows
_ROOM_STEP = 512
_MOST_MISFITS = 2

Place = tuple[int, str, Any]  # of a tensor of recurrent state: the layer, its attribute, a key


class StepGraph:
    """Where steps cannot be captured, `run` is a plain call."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._borrower: Contents | None = None
        self._misfits = 0  # the borrower's steps in a row that were unlike their rehearsal
        self._warned: set[str] = set()
        self.clear()

    def clear(self) -> None:
        """Frees the graph and its buffers."""
        self._made_for: tuple[ModelState, int, bool] | None = None
        self._spare: list[Any] = []  # each streamed layer's buffers, while nobody has them
        self._fault: str | None = None  # found by trying
        self._forget_graph()

    def _forget_graph(self) -> None:
        self._room = 0  # positions that the buffers serve without moving
        self._form: Any = None  # of the rehearsed call, and of the buffers that it used
        self._replay: Callable[[], None] | None = None
        self._inputs: dict[str, Tensor] = {}
        self._states: dict[Place, Tensor] = {}
        self._output: tuple[type, str, Tensor] | None = None  # its class, its cache's name, logits

    def lend(self, contents: Contents, state: ModelState, batch: int) -> None:
        """From now on `run` serves this cache, which is empty or has `batch` rows."""
        if not graphs.captures_on(self._model.device) or self._borrower is contents:
            return
        known, mode = self._made_for, torch.is_inference_mode_enabled()
        if not (known and known[1:] == (batch, mode) and known[0].same(state)):
            self.clear()
            self._made_for = state, batch, mode
        hooked = any(layer.has_hooks for layer in contents.streamed)
        reason = contents.why_steps_vary or graphs.why_not_captured(self._model) or self._fault
        if reason or hooked:
            return self._warn(reason or "a trace is being dumped")
        if contents.length >= self._room:
            self._spare = []
            self._forget_graph()
        spare, self._spare, self._borrower, self._misfits = self._spare, [], contents, 0
        for layer, buffers in zip(contents.streamed, spare, strict=False):
            layer.exchange_buffers(buffers)

    def take_back(self) -> None:
        """The cache goes on in buffers of its own."""
        contents, self._borrower = self._borrower, None
        if contents is None:
            return
        if not self._room or contents.journal.undos or not contents.length:
            return self._forget_graph()
        for _, holder, key in _state_places(contents):
            holder[key] = holder[key].clone()
        self._spare = [layer.exchange_buffers(None) for layer in contents.streamed]

    def run(self, forward: Forward, kwargs: dict[str, Any]) -> Any:
        """Any call of the model. The mask of a single token must not hide that token."""
        contents, ids = self._borrower, kwargs.get("input_ids")
        if contents is None:
            return forward(**kwargs)
        tokens = (kwargs["inputs_embeds"] if ids is None else ids).shape[1]
        if self._room and contents.length + tokens > self._room:
            self._thaw(contents)
        reads = contents.prompt_length or not contents.length
        if self._fault or ids is None or tokens > 1 or reads or contents.records_past:
            return forward(**kwargs)
        asks_more = any(name.startswith("output_") and value for name, value in kwargs.items())
        if asks_more or kwargs.get("position_ids") is None:
            return forward(**kwargs)
        try:
            return run_pass(contents, partial(self._step, contents), forward, (), kwargs)
        except _CaptureError as error:
            self._thaw(contents)
            self._fault = f"capturing failed: {error.__cause__}"
        self._warn(self._fault)
        return forward(**kwargs)

    def _step(self, contents: Contents, forward: Forward, /, **kwargs: Any) -> Any:
        """A form of call is first rehearsed, then captured, and from then on replayed."""
        length, layers = contents.length, contents.streamed
        kwargs.pop("attention_mask", None)  # the layers know their own padding
        inputs = {name: value for name, value in kwargs.items() if isinstance(value, Tensor)}
        if self._form not in (None, form := _form(contents, kwargs)):
            self._misfits = 0 if self._replay else self._misfits + 1
            self._thaw(contents)
        if self._form is None:
            batch = contents.batch
            room = round_up(max(length + length // batch, _LEAST_ROOM // batch) + 1, _ROOM_STEP)
            for layer in layers:
                layer.make_room(room)
            self._room = room
        for layer in layers:
            layer.provide_next()
        assert contents.passes.current is not None
        contents.passes.current.on_device = True
        if self._form is None:
            output, self._form = self._rehearse(contents, forward, kwargs), form
            return output
        if self._replay is None:
            self._capture(contents, forward, kwargs, inputs)
        assert self._replay and self._output
        for name, value in inputs.items():
            self._inputs[name].copy_(value)
        for place, holder, key in _state_places(contents):
            if holder[key] is not self._states[place]:
                holder[key] = self._states[place].copy_(holder[key])
        for layer in layers:
            layer.replayed(length + 1)
        self._replay()
        kind, name, logits = self._output
        return kind(logits=logits.clone(), **{name: kwargs[contents.traits.cache_keyword]})

    def _rehearse(self, contents: Contents, forward: Forward, kwargs: dict[str, Any]) -> Any:
        before = _states(contents)
        with graphs.batched_experts(self._model), graphs.Rehearsal() as rehearsal:
            output = forward(**kwargs)
        in_place = all(tensor is before.get(place) for place, tensor in _states(contents).items())
        self._fault = rehearsal.fault or (None if in_place else "its recurrent state moves")
        if self._misfits > _MOST_MISFITS:
            self._fault = self._fault or "its inputs change shape at every step"
        if self._fault:
            self._warn(self._fault)
        return output

    def _capture(
        self,
        contents: Contents,
        forward: Forward,
        kwargs: dict[str, Any],
        inputs: dict[str, Tensor],
    ) -> None:
        self._inputs = {name: value.clone() for name, value in inputs.items()}
        self._states, step = _states(contents), partial(forward, **kwargs | self._inputs)
        try:
            with graphs.batched_experts(self._model):
                replay, output = graphs.capture(step, self._model.device)
        except RuntimeError as error:
            raise _CaptureError from error
        name = next(name for name, value in output.items() if isinstance(value, LayeredCache))
        self._replay, self._output = replay, (type(output), name, output.logits)

    def _thaw(self, contents: Contents) -> None:
        """Drops the graph, so that the buffers may move again."""
        self._forget_graph()
        for layer in contents.streamed:
            layer.stream.reserve(0, recapture=True)

    def _warn(self, reason: str) -> None:
        if reason not in self._warned:
            self._warned.add(reason)
            graphs.warn_eager(reason)


class _CaptureError(Exception):
    pass


def _form(contents: Contents, kwargs: dict[str, Any]) -> Any:
    """All that a graph takes for granted."""
    arguments = {
        name: (value.shape, value.dtype) if isinstance(value, Tensor) else value
        for name, value in kwargs.items()
        if not isinstance(value, LayeredCache)
    }
    states = {place: (state.shape, state.dtype) for place, state in _states(contents).items()}
    return arguments, states, [layer.buffers_key for layer in contents.streamed]


def _states(contents: Contents) -> dict[Place, Tensor]:
    return {place: holder[key] for place, holder, key in _state_places(contents)}


def _state_places(contents: Contents) -> Iterator[tuple[Place, dict[Any, Any], Any]]:
    """Each tensor that the layers hold beside their streams, as `holder[key]`."""
    for index, layer in enumerate(contents.stateful):
        for name, value in vars(layer).items():
            holder, keys = (value, value) if isinstance(value, dict) else (vars(layer), [name])
            for key in keys:
                if isinstance(holder[key], Tensor):
                    yield (index, name, key), holder, key
