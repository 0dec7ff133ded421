"""Capturing a decoding step in a CUDA graph, which spares the host its thousand launches.

Nothing is compiled: the graph replays the kernels of an eager step. A failed capture can leave CUDA
unusable, so the step is first rehearsed, under a watch for what a graph cannot replay.
"""

import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_DEPEND_ON_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Tensor
    output: Tensor


class Graphs:
    """One model's steps, by their shape. They never run at once, so they share their memory."""

    def __init__(self, model: Any, wanted: bool, why_not: str | None = None) -> None:
        self._model, self._device = model, model.device
        self._captured: dict[Hashable, _Captured] = {}
        self.are_on = wanted and self._device.type == "cuda"
        if self.are_on and (reason := why_not or _why_not_captured(model)):
            self.give_up(reason)
        self._pool = torch.cuda.graph_pool_handle() if self.are_on else None

    def __contains__(self, shape: Hashable) -> bool:
        return shape in self._captured

    def run(self, shape: Hashable, step: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        """`step(inputs)`, valid until the next call. The first of a shape is its rehearsal."""
        if not self.are_on:
            return step(inputs)
        if captured := self._captured.get(shape):
            captured.inputs.copy_(inputs)
            captured.graph.replay()
            return captured.output
        with _batched_experts(self._model):
            with _Rehearsal() as rehearsal:
                output = step(inputs)
            if rehearsal.fault:
                self.give_up(rehearsal.fault)
            else:
                self._capture(shape, step, inputs)
        return output

    def give_up(self, reason: str) -> None:
        if self.are_on:
            self.are_on, self._captured = False, {}
            warn_eager(reason)

    def _capture(self, shape: Hashable, step: Callable[[Tensor], Tensor], inputs: Tensor) -> None:
        graph, device = torch.cuda.CUDAGraph(), self._device
        try:
            # torch.cuda.graph stays on its own stream when a capture fails; this one leaves it.
            with (
                torch.cuda.device(device),
                torch.cuda.stream(torch.cuda.current_stream(device)),
                torch.cuda.graph(graph, self._pool, _capture_stream(device), "thread_local"),
            ):
                output = step(inputs)
        except RuntimeError as error:
            return self.give_up(f"capturing failed: {error}")
        self._captured[shape] = _Captured(graph, inputs, output)


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """The allocator reuses a pool's blocks only within one stream."""
    return torch.cuda.Stream(device)


def _why_not_captured(model: Any) -> str | None:
    """What would make a replay differ from a call, as far as the model's modules show."""
    if (
        len({part.device for part in model.parameters()}) > 1
        or (getattr(model, "tp_size", 0) or 1) > 1
    ):
        return "it spans several devices"
    if torch.is_autocast_enabled(model.device.type):
        return "autocast is on"
    for module in model.modules():
        hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
        # transformers' own only collect outputs, when a call asks for them.
        if any(
            not str(getattr(hook, "__module__", "")).startswith("transformers.") for hook in hooks
        ):
            return "it has forward hooks"
        if "forward" in vars(module) or module._compiled_call_impl is not None:
            return "its forward is compiled or wrapped"
    return None


def warn_eager(reason: str) -> None:
    warnings.warn(
        f"this model decodes without a CUDA graph, which is slower, because {reason}", stacklevel=3
    )


class _Rehearsal(TorchDispatchMode):
    """Runs a step as usual. Afterwards `fault` says why a graph could not stand for it, if so."""

    def __init__(self) -> None:
        super().__init__()
        self.fault: str | None = None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with self:  # in inference mode, operators such as `item` arrive whole
            result = op.decompose(*args, **kwargs)
        if result is not NotImplemented:
            return result
        result = op(*args, **kwargs)
        tensors = [t for t in tree_leaves((args, kwargs, result)) if isinstance(t, Tensor)]
        if _reads_values(op, args, kwargs) and any(t.is_cuda for t in tensors):
            self.fault = self.fault or f"a step waits for the device, in {op}"
        elif _crosses_devices(op, tensors):
            self.fault = self.fault or f"a step copies between devices, in {op}"
        return result


def _reads_values(op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if op.overloadpacket.__name__ in ("index", "index_put", "index_put_"):
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return not _DEPEND_ON_VALUES.isdisjoint(op.tags) and kwargs.get("output_size") is None


def _crosses_devices(op: Any, tensors: list[Tensor]) -> bool:
    name = op.overloadpacket.__name__
    if name == "lift_fresh":  # `torch.tensor`, whose own copy no mode sees
        return tensors[0].is_cuda
    return len({t.device for t in tensors if t.dim() or name in ("_to_copy", "copy_")}) > 1


@contextmanager
def _batched_experts(model: Any) -> Iterator[None]:
    """A mixture of experts decodes by `batched_mm`, since `grouped_mm` waits on most GPUs."""
    own = model.get_experts_implementation()
    ours = {
        part: "batched_mm" if way in ("auto", "grouped_mm") else way for part, way in own.items()
    }
    if ours == own:
        yield
        return
    model.set_experts_implementation(ours)
    try:
        yield
    finally:
        model.set_experts_implementation(own)
