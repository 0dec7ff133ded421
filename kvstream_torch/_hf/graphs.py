"""Capturing a decoding step in a CUDA graph, which spares the host its thousand launches.

Nothing is compiled: the graph replays the kernels of an eager step. A failed capture can leave CUDA
unusable, so the step is first rehearsed, under a watch for what a graph cannot replay.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .traits import arguments_of

Result = TypeVar("Result")
_DEPEND_ON_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def captures_on(device: torch.device) -> bool:
    return device.type == "cuda"


def memory_pool() -> Any:
    """For graphs that never run at once, and so can share their activations."""
    return torch.cuda.graph_pool_handle()


def capture(
    step: Callable[[], Result], device: torch.device, pool: Any = None
) -> tuple[Callable[[], None], Result]:
    """Records `step` without running it. Returns how to replay it, and the result that each
    replay overwrites."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
    with torch.cuda.device(device):  # noqa: SIM117
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            return graph.replay, step()


def why_not_captured(model: Any) -> str | None:
    """What would make a replay differ from a call, as far as the model's modules show."""
    if "position_ids" not in arguments_of(type(model)):
        return "it takes no position_ids"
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


class Rehearsal(TorchDispatchMode):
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
        if _reads_values(op, args, kwargs) and any(captures_on(t.device) for t in tensors):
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
        return captures_on(tensors[0].device)
    return len({t.device for t in tensors if t.dim() or name in ("_to_copy", "copy_")}) > 1


@contextmanager
def batched_experts(model: Any) -> Iterator[None]:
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
