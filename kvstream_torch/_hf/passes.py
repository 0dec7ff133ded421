"""What the layers of one cache share about the forward pass that they are in."""

from typing import Any

import torch
from torch import Tensor

from .._base.tensors import pinned_for
from .changes import DeferredStates


class Pass:
    """One forward pass, from the outermost model that is given the cache until it returns."""

    def __init__(self, on_device: bool, causal: int = 1) -> None:
        self.on_device = on_device  # the host's lengths must not be used, as in a CUDA graph
        self.causal = causal  # how many of the last tokens' outputs are read, or 0 for all
        self.deferred: DeferredStates | None = None
        self.unread = 0  # handles that no attention has been through yet
        self.padding: Tensor | None = None  # bool [batch, tokens], as a model's indexer saw it
        self.plan: tuple[Any, Any] | None = None  # a mask, and what the first layer read in it


class Passes:
    def __init__(self, model_type: str) -> None:
        self.model_type = model_type
        self.current: Pass | None = None
        self.prompting = False  # `generate` is reading its prompt
        self.reserved = 0  # positions
        self.compileable = False  # a decode step can be one graph
        self.shares_mask = False  # a stock layer needs the mask that the streamed ones get
        self.lent = False  # some layer has handed out its keys and values
        self.together = False  # the cache is cropping or reordering its streams all at once
        self._flag: tuple[Tensor, Any] | None = None  # a bool in RAM, and numpy's view of it

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"current": None, "prompting": False, "_flag": None}

    @property
    def in_graph(self) -> bool:
        """Whether this code will be replayed at other lengths, which only the device knows."""
        return torch.compiler.is_compiling() or bool(self.current and self.current.on_device)

    def noticed(self, fault: Tensor, wait: bool) -> bool:
        """Whether the device has found `fault`. Without waiting, a GPU's answer is a step late."""
        if self._flag is None:
            with torch.inference_mode(False):
                flag = pinned_for(torch.zeros((), dtype=torch.bool, device="cpu"), fault.device)
            self._flag = flag, flag.numpy()
        flag, view = self._flag
        if not view:
            flag.copy_(fault, non_blocking=not wait)
        if view:
            self._flag = None  # copies that are still on their way go to the old one
        return self._flag is None
