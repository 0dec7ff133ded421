"""The memory of recurrent layers, such as Mamba's: their states, and their scratch in a prefill."""

import weakref
from copy import deepcopy
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_DELTA_BLOCK = 64  # tokens that the gated delta rule takes at once


def mixers(model: Any) -> list[Any]:
    """The modules that carry a state from token to token."""
    return [part for part in model.get_decoder().modules() if hasattr(part, "A_log")]


def state_values(mixer: Any) -> int:
    if hasattr(mixer, "ssm_state_size"):  # Mamba
        return int(mixer.intermediate_size * mixer.ssm_state_size)
    if hasattr(mixer, "head_k_dim"):  # the gated delta rule
        return int(mixer.num_v_heads * mixer.head_k_dim * mixer.head_v_dim)
    return int(mixer.A_log.numel() * getattr(mixer, "head_dim", 0) ** 2)


def fusing_package(mixer: Any) -> str:
    """With this package, transformers runs the layer on a GPU in kernels with little scratch."""
    return "mamba_ssm" if hasattr(mixer, "ssm_state_size") else "fla"


def is_fused(mixer: Any, gpu: bool) -> bool:
    return gpu and find_spec(fusing_package(mixer)) is not None


class MixerScratch(NamedTuple):
    """A mixer pads its input to whole blocks of tokens."""

    block: int = 1
    first_block_bytes: int = 0
    later_block_bytes: int = 0

    def bytes(self, tokens: int) -> int:
        return self.first_block_bytes + (tokens - 1) // self.block * self.later_block_bytes


def measure_scratch(mixer: Any, hidden_size: int, dtype: torch.dtype) -> MixerScratch:
    """Runs a mixer that is on the meta device, and follows its tensors. No formula would do,
    since the scratch differs many times over between releases of transformers."""
    mixer, block = deepcopy(mixer).to(dtype).eval(), getattr(mixer, "chunk_size", _DELTA_BLOCK)

    def peak(tokens: int) -> int:
        hidden = torch.empty(1, tokens, hidden_size, dtype=dtype, device="meta")
        with torch.no_grad(), _LiveBytes() as live:
            mixer(hidden)
        return live.peak

    two, three = peak(2 * block), peak(3 * block)  # one block alone is spared some copies
    return MixerScratch(block, 2 * two - three, three - two)


class _LiveBytes(TorchDispatchMode):
    """The most bytes that the operations in its block held at one time."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = 0
        self._sizes: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for given in args:  # weights, and what the block began with, are not scratch
            if isinstance(given, Tensor):
                self._sizes.setdefault(given.untyped_storage(), 0)
        result = op(*args, **kwargs or {})
        for made in result if isinstance(result, tuple | list) else (result,):
            if isinstance(made, Tensor):
                self._sizes.setdefault(storage := made.untyped_storage(), storage.nbytes())
        self.peak = max(self.peak, sum(self._sizes.values()))
        return result
