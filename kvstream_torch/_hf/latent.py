"""transformers' latent attention: `update` gets the latent, and `expand_kv` makes keys of it.

With our cache nothing is expanded there. Attention takes the expanding matrices instead.
"""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from .._stream.latent import Expansion
from .handle import Handle
from .support import refusal

# For each attention module that had to be probed: what its matrix depends on, and the matrix.
_probed: WeakKeyDictionary[Any, tuple[object, Tensor]] = WeakKeyDictionary()
_ADAPTER_STATE = ("active_adapters", "disable_adapters", "merged", "scaling")  # PEFT's names


def expand_unless_ours(own: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Stands before `expand_kv`."""
    if args and isinstance(args[0], Handle):
        return args[0], args[0]
    return own(module, *args, **kwargs)


def expansion_of(module: Any, like: Tensor) -> Expansion:
    """An attention module's matrices, in the dtype of `like` and on its device."""
    linear, own = module.kv_b_proj, module.qk_nope_head_dim
    matrix = linear.weight if _is_plain(linear) else _effective_weight(module, like)
    matrices = matrix.to(like).unflatten(0, (-1, own + module.v_head_dim))
    return Expansion(matrices[:, :own], matrices[:, own:])


def _is_plain(linear: Any) -> bool:
    if type(linear) is not torch.nn.Linear or type(linear.weight) is not torch.nn.Parameter:
        return False
    hooked = linear._forward_hooks or linear._forward_pre_hooks
    return linear.bias is None and not hooked and not linear.weight.is_meta


@torch.compiler.disable
def _effective_weight(module: Any, like: Tensor) -> Tensor:
    """The matrix of a quantised, adapted, sharded or offloaded layer: its output for an identity.

    It is kept until the layer changes, and then rewritten in place, for a CUDA graph's sake.
    """
    linear, state = module.kv_b_proj, _state(module.kv_b_proj)
    known, kept = _probed.get(module, (None, None))
    if kept is not None and known == state:
        return kept
    with torch.inference_mode(False), torch.no_grad():
        size = module.kv_lora_rank
        inputs = torch.eye(size + 1, size, dtype=like.dtype, device=like.device)  # and then zeros
        outputs = linear(inputs[None, None])[0, 0]
        if outputs[size].any():
            reason = "the layer that expands its latent has a bias"
            raise refusal(module.config.model_type, reason)
        matrix = outputs[:size].T.to(like).contiguous()
        if kept is not None and _form(kept) == _form(matrix):
            matrix = kept.copy_(matrix)
    _probed[module] = (
        _state(linear),
        matrix,
    )  # a quantised layer may repack itself in its first call
    return matrix


def _form(tensor: Tensor) -> object:
    return tensor.shape, tensor.dtype, tensor.device


def _state(linear: Any) -> object:
    tensors = [(t.device, t.dtype) if t.is_meta else _edition(t) for t in linear.parameters()]
    adapters = [repr(getattr(linear, name, None)) for name in _ADAPTER_STATE]
    return id(linear), tensors, adapters, [*linear._forward_pre_hooks, *linear._forward_hooks]


def _edition(tensor: Tensor) -> object:
    return id(tensor), _form(tensor), 0 if tensor.is_inference() else tensor._version
