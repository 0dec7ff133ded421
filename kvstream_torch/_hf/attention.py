"""The attention function that is registered with transformers.

It streams when the keys are a Handle. For sliding layers and ordinary caches it does what the
model did before.
"""

import sys
import warnings
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from .layers import Handle
from .masks import make_mask, padding_of, spelled_out
from .support import refusal, text_config

_SDPA, _EAGER = "kvstream", "kvstream_eager"
_IGNORABLE = ("position_ids", "cache_position", "input_ids", "logits_to_keep", "labels")


def install(model: Any) -> None:
    config = text_config(model)
    before = config._attn_implementation
    if before in (_SDPA, _EAGER):
        return
    if before not in ("sdpa", "eager"):
        warnings.warn(
            f"this model's attention was {before}; layers and caches that are not streamed now "
            "use PyTorch's SDPA, until you call model.set_attn_implementation",
            stacklevel=3,
        )
    name = _EAGER if before == "eager" else _SDPA
    keys = [key for key in model.config.sub_configs if getattr(model.config, key) is config]
    model.set_attn_implementation({keys[0]: name} if keys else name)
    if config._attn_implementation != name:
        raise refusal(model.config.model_type, "its attention implementation cannot be replaced")


def _attention(
    eager: bool,
    module: Any,
    query: Tensor,
    key: Any,
    value: Any,
    attention_mask: Any,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    if isinstance(key, Handle):
        return _streamed(module, query, key, attention_mask, kwargs), None
    queries, context = query.shape[2], key.shape[2]
    eager = eager or kwargs.get("softcap") is not None or kwargs.get("s_aux") is not None
    is_causal = kwargs.get("is_causal")
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    # SDPA's own causality is right only for one query, or for a square.
    if attention_mask is not None or (is_causal and queries > 1 and (eager or queries < context)):
        attention_mask = spelled_out(attention_mask, queries, context, query.device)
    if not eager:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)
    if attention_mask is not None and attention_mask.dtype == torch.bool:
        attention_mask = torch.where(
            attention_mask, query.new_zeros(()), torch.finfo(query.dtype).min
        )
    return _own_eager(module)(module, query, key, value, attention_mask, **kwargs)


def _own_eager(module: Any) -> Any:
    for base in type(module).__mro__:
        if function := getattr(sys.modules[base.__module__], "eager_attention_forward", None):
            return function
    raise refusal(type(module).__name__, "it has no eager attention for its unstreamed layers")


@torch.compiler.disable
def _streamed(module: Any, q: Tensor, handle: Handle, mask: Any, kwargs: dict[str, Any]) -> Tensor:
    stream, indices = handle.layer.stream, kwargs.get("indices")
    if reason := _unsupported(module, handle, kwargs):
        raise refusal(handle.layer.passes.model_type, reason)
    if not handle.readers:
        handle.mask = (
            handle.layer.new_padding if indices is not None else _new_padding(handle, q, mask)
        )
    elif stream.length != handle.shape[2]:
        raise refusal(handle.layer.passes.model_type, "it reuses keys after the cache has changed")
    k, v = handle.kv
    if k.dtype != v.dtype or q.dtype != v.dtype:  # under autocast, rotary embedding widens q and k
        k, q = k.to(v.dtype), q.to(v.dtype)
    sinks = kwargs.get("s_aux")
    out = stream._attend(
        q.to(handle.device),
        (k, v),
        kwargs.get("scaling"),
        handle.mask,
        indices,
        kwargs.get("softcap"),
        sinks.to_local() if hasattr(sinks, "to_local") else sinks,  # type: ignore[union-attr]
        reader=handle.readers,
    )
    handle.readers += 1
    handle.layer.passes.advanced = True
    return out.transpose(1, 2).to(q.device)


def _unsupported(module: Any, handle: Handle, kwargs: dict[str, Any]) -> str | None:
    """Anything that would change the result if we ignored it."""
    if kwargs.get("dropout"):
        return "attention dropout is on (call model.eval())"
    if kwargs.get("sliding_window"):
        return "a layer that caches every token attends through a sliding window"
    if kwargs.get("is_causal") is False or not getattr(module, "is_causal", True):
        return "its attention is not causal"
    if kwargs.get("output_attentions"):
        return "output_attentions needs every attention weight, and they are never computed"
    if kwargs.get("use_cache") is False and handle.shape[2] > handle.kv[0].shape[2]:
        return "use_cache=False feeds the whole sequence again at every step"
    for name, value in kwargs.items():
        if isinstance(value, Tensor) and name not in ("indices", "s_aux", *_IGNORABLE):
            return f"its attention takes {name}, which would be ignored"
    return None


def _new_padding(handle: Handle, q: Tensor, mask: Any) -> Tensor | None:
    """The padding of this call's tokens, once the mask is known to say nothing else."""
    passes = handle.layer.passes
    context, past = handle.shape[2], handle.layer.stream.length
    changed = "the attention mask changes the padding of tokens that are already cached"
    if mask is None:
        if handle.layer.stream._padded:
            raise refusal(passes.model_type, f"{changed} (pass attention_mask in every call)")
        return None
    if (padding := passes.checked_padding(mask, context)) is None:
        if (padding := padding_of(mask, len(q), q.shape[2], context)) is None:
            raise refusal(
                passes.model_type, "it has a custom attention mask, which would be ignored"
            )
        if len(q) == handle.layer.stream._batch:
            cached = handle.layer.stream._real()
            if not torch.equal(cached, padding[:, :past].to(cached.device)):
                raise refusal(passes.model_type, changed)
        passes.remember(mask, context, padding)
    return padding[:, past:].to(handle.device)


for _name in (_SDPA, _EAGER):
    AttentionInterface.register(_name, partial(_attention, _name == _EAGER))
    AttentionMaskInterface.register(_name, make_mask)
