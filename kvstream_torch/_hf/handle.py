"""What stands for a streamed layer's keys and values between `update` and attention."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from .support import refusal


class _BypassError(ValueError, AttributeError):
    """An AttributeError too, so that `hasattr` on a handle still answers."""


class Handle:
    """It is not a tensor on purpose: a model that does its own attention then raises, instead of
    attending to the new tokens alone."""

    def __init__(self, layer: Any, kv: tuple[Tensor, Tensor]) -> None:
        """`layer` is a StreamedLayer or a SharedLayer."""
        self.layer, self.passes, self.kv = layer, layer.passes, kv
        self.readers = 0  # model layers that have attended through this handle
        self.tiles = 1  # times that the model has repeated the KV heads

    @property
    def shape(self) -> torch.Size:
        batch, heads, tokens, size = self.kv[0].shape
        length = self.layer.length + (0 if self.readers else tokens)
        return torch.Size((batch, heads * self.tiles, length, size))

    @property
    def dtype(self) -> torch.dtype:
        return self.kv[0].dtype

    @property
    def device(self) -> torch.device:
        return self.kv[0].device

    def to(self, *args: Any, **kwargs: Any) -> "Handle":
        """A layer on another device sends its queries here instead."""
        return self

    def repeat(self, batch: int, heads: int, tokens: int, size: int) -> "Handle":
        """JetMoE repeats keys and values alike, once for each expert."""
        if (batch, tokens, size) != (1, 1, 1):
            self.refuse()
        self.tiles = heads
        return self

    def refuse(self, *args: Any) -> NoReturn:
        reason = "it works on cached keys or values outside transformers' attention interface"
        raise _BypassError(str(refusal(self.passes.model_type, reason)))

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self.refuse()

    __getitem__ = __mul__ = __add__ = __rmatmul__ = refuse

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        given = [*args, *(kwargs or {}).values()]
        given += [part for arg in given if isinstance(arg, list | tuple) for part in arg]
        next(arg for arg in given if isinstance(arg, cls)).refuse()
