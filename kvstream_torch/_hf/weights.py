"""Reading a model's tensors: samples that are cheap enough for every request, and a full digest."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

_FOLD_WORDS = 1021  # a prime, so that no pattern in a matrix lines up with the fold


def plain_parts(value: Any) -> Iterator[Tensor]:
    """The ordinary tensors inside a quantised, sharded or packed one."""
    if isinstance(value, tuple | list):
        for part in value:
            yield from plain_parts(part)
    elif is_traceable_wrapper_subclass(value):
        yield from plain_parts([getattr(value, name) for name in value.__tensor_flatten__()[0]])
    elif isinstance(value, Tensor) and value.numel():
        yield value.dequantize() if value.is_quantized else value


class WeightSamples:
    """Tells whether tensors have changed, without reading them all or waiting for the device.

    torch counts edits in place, except those through `.data` or in inference mode. For those it
    keeps each tensor's first row and first column, which any edit of whole rows or columns crosses.
    """

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self.counts: list[tuple[torch.dtype, torch.Size, int]] = []
        self.addresses: list[int] = []
        lines = defaultdict(list)
        with torch.no_grad():
            for part in plain_parts(list(tensors)):
                if part.is_meta:  # offloaded, and made anew by every forward pass
                    continue
                edits = 0 if part.is_inference() else part._version
                self.counts.append((part.dtype, part.shape, edits))
                self.addresses.append(part.data_ptr())
                for size, stride in zip(part.shape or (1,), part.stride() or (1,), strict=True):
                    lines[part.device, part.dtype].append(part.as_strided((size,), (stride,)))
            self.lines = [torch.cat(alike).view(torch.uint8) for alike in lines.values()]

    def same_values(self, other: "WeightSamples") -> bool:
        """Moving tensors to another device changes no value."""
        return self.counts == other.counts and self._bytes() == other._bytes()

    def _bytes(self) -> list[bytes]:
        return [line.cpu().numpy().tobytes() for line in self.lines]


def digest(value: Any) -> bytes:
    """Covers every byte. The device folds them into rows and sums each row and each column, at the
    speed of its memory, and only those sums are hashed."""
    hashed = hashlib.sha256()
    for part in plain_parts(value):
        data = part.detach().contiguous().view(-1).view(torch.uint8)
        whole = len(data) - len(data) % (8 * _FOLD_WORDS)
        aligned = data[:whole].clone() if data.storage_offset() % 8 else data[:whole]
        words = aligned.view(torch.int64).view(-1, _FOLD_WORDS)
        hashed.update(f"{part.dtype}{tuple(part.shape)}".encode())
        for piece in (words.sum(0), words.sum(1), data[whole:]):
            hashed.update(piece.cpu().numpy().tobytes())
    return hashed.digest()


def stored_weights(model: Any) -> Iterator[tuple[str, Any]]:
    """The state dict, with what accelerate has offloaded read back one tensor at a time."""
    for name, value in model.state_dict().items():
        if isinstance(value, Tensor) and value.is_meta:
            value = _offloaded(model, name)
        yield name, value


def _offloaded(model: Any, name: str) -> Tensor:
    path = name.split(".")
    for depth in reversed(range(len(path))):
        hook = getattr(model.get_submodule(".".join(path[:depth])), "_hf_hook", None)
        for part in getattr(hook, "hooks", [hook]):
            if (held := getattr(part, "weights_map", None)) is not None:
                return held[".".join(path[depth:])]
    raise ValueError(f"the model's {name} is on the meta device; load its weights first")
