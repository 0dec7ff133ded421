"""Attention for streamed layers. Every other call goes to the model's own function, untouched."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._stream.latent import Expansion
from .handle import Handle
from .latent import expansion_of
from .layers import widened
from .masks import MaskPlan, plan_for
from .rows.ring import RingMask
from .support import refusal

_UNDERSTOOD = frozenset(
    ("indices", "s_aux", "position_ids", "cache_position", "input_ids", "logits_to_keep", "labels")
)
_MOST_SCORES = 2**25  # held at once for the queries that attend densely


def attend(own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Stands before each of transformers' attention functions."""
    if isinstance(args[2] if len(args) > 2 else kwargs.get("key"), Handle):
        return _streamed(*args, **kwargs), None
    if isinstance(mask := args[4] if len(args) > 4 else kwargs.get("attention_mask"), RingMask):
        return mask.attend(*args, **kwargs), None
    return own(*args, **kwargs)


def _streamed(
    module: Any, query: Tensor, key: Handle, value: Any, attention_mask: Any, **kwargs: Any
) -> Tensor:
    """Returns [batch, queries, heads, size], as transformers' own functions do."""
    handle, passes, indices = key, key.passes, kwargs.get("indices")
    if reason := _unsupported(module, handle, value, attention_mask, kwargs):
        raise refusal(passes.model_type, *reason)
    current = passes.current
    assert current is not None
    if indices is not None:
        plan = MaskPlan(current.padding)
    elif current.plan and (current.plan[0] is attention_mask or handle.readers):
        plan = current.plan[1]
    else:
        plan = plan_for(attention_mask, handle, query.shape[2])
        current.plan = attention_mask, plan

    (k, v), q = handle.kv, query
    if k.dtype != v.dtype or q.dtype != v.dtype:  # under autocast, rotary embedding widens q and k
        k, q = k.to(v.dtype), q.to(v.dtype)
    if q.device != k.device:
        q = q.to(k.device)
    if handle.tiles > 1:  # bring the query heads of each KV head together
        q = q.unflatten(1, (handle.tiles, -1)).transpose(1, 2).flatten(1, 2)
    padding = plan.padding if plan.padding is None else plan.padding.to(k.device)
    scale, softcap, sinks = kwargs.get("scaling"), kwargs.get("softcap"), kwargs.get("s_aux")
    sinks = sinks.to_local() if hasattr(sinks, "to_local") else sinks  # type: ignore[union-attr]
    expansion = expansion_of(module, k) if handle.layer.latent else None
    kv, rest = (k, v if expansion else widened(v, k)), (softcap, sinks, handle.readers, expansion)
    out = handle.layer.attend(q, kv, scale, padding, indices, *rest)
    current.unread -= not handle.readers
    handle.readers += 1
    if plan.dense is not None:
        out = _with_dense(out, plan, q, kv, handle, (scale, softcap, sinks), expansion)
    if handle.tiles > 1:
        out = out.unflatten(1, (-1, handle.tiles)).transpose(1, 2).flatten(1, 2)
    out = (out if kv[1] is v else out[..., : v.shape[3]]).transpose(1, 2).contiguous()
    return out if q is query else out.to(query.device)


def _unsupported(
    module: Any, handle: Handle, value: Any, mask: Any, kwargs: dict[str, Any]
) -> tuple[str, ...]:
    """Anything that would change the result if we ignored it, and its remedy if there is one."""
    if value is not handle or handle.passes.current is None:
        return ("it attends to cached keys with other values, or in a later forward pass",)
    if kwargs.get("dropout"):
        return "attention dropout is on", "call model.eval()"
    if kwargs.get("sliding_window"):
        return ("a layer that caches every token attends through a sliding window",)
    if mask is None and False in (kwargs.get("is_causal"), getattr(module, "is_causal", True)):
        return ("its attention is not causal",)
    if kwargs.get("output_attentions"):
        return ("output_attentions needs every attention weight, and they are never computed",)
    for name, given in kwargs.items():
        if name not in _UNDERSTOOD and isinstance(given, Tensor):
            return (f"its attention takes {name}, which would be ignored",)
    return ()


@torch.compiler.disable
def _with_dense(
    out: Tensor,
    plan: MaskPlan,
    q: Tensor,
    kv: tuple[Tensor, Tensor],
    handle: Handle,
    softmax: tuple[float | None, float | None, Tensor | None],
    expansion: Expansion | None,
) -> Tensor:
    """Replaces the rows of the plan's dense queries, reading the whole layer for them."""
    assert plan.dense is not None and plan.visible is not None
    (_, heads, queries, size), (scale, softcap, sinks) = q.shape, softmax
    dense = plan.dense[:, -queries:].to(q.device)
    visible = plan.visible[:, 0, -queries:].to(q.device).expand(-1, queries, -1)
    keys, values = handle.layer.read()
    q = expansion.absorb(q, keys.shape[3]) if expansion else q
    past, out = keys.shape[2] - kv[0].shape[2], out.clone()
    for row in dense.any(1).nonzero()[:, 0].tolist():
        k = torch.cat([keys[row, :, :past], kv[0][row]], 1).float()
        v = torch.cat([values[row, :, :past], kv[1][row]], 1).float()
        for tile in dense[row].nonzero()[:, 0].split(max(_MOST_SCORES // heads // k.shape[1], 1)):
            scores = q[row, :, tile].float().reshape(len(k), -1, k.shape[2]) @ k.mT
            scores = scores.view(heads, len(tile), -1) * (size**-0.5 if scale is None else scale)
            if softcap:
                scores = softcap * torch.tanh(scores / softcap)
            scores = scores.masked_fill(~visible[row, tile], -torch.inf)
            total = scores.logsumexp(2, keepdim=True)
            if sinks is not None:
                total = total.logaddexp(sinks.float()[:, None, None])
            mixed = (scores - total).exp().view(len(k), -1, k.shape[1]) @ v
            mixed = mixed.view(heads, len(tile), -1).to(out.dtype)
            out[row, :, tile] = (mixed @ expansion.to_values.mT).to(out) if expansion else mixed
    return out
