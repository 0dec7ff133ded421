"""Attention masks. Causal attention needs only the padding, so no queries x context is built."""

from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function, sdpa_mask

from ..kernels.layout import MAX_QUERIES
from .handle import Handle
from .rows.ring import RingOffset
from .support import refusal

# The dtypes that mark the two masks that are made here for streamed layers:
_PADDING = torch.uint8  # [batch, 1, 1, n], causality implied; n is 0, the new tokens or all
_OVERLAID = torch.int8  # [batch, 1, queries, context], from a model that adds to causality
_CHANGED = "the attention mask changes the padding of tokens that are already cached"


class Offset(IntEnum):
    """A streamed layer's `kv_offset`. It is how a mask function can tell whom the mask is for."""

    STREAMED = 0


class MaskPlan(NamedTuple):
    """What a mask asks of every streamed layer. Causal attention cannot serve `dense` queries."""

    padding: Tensor | None = None  # bool [batch, tokens], False for padding
    dense: Tensor | None = None  # bool [batch, queries]
    visible: Tensor | None = None  # bool [batch, 1, queries or 1, context]: what those see


def make_mask(own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Stands before each of transformers' mask functions."""
    if isinstance(offset := kwargs.get("kv_offset"), RingOffset):
        return offset.mask(kwargs["mask_function"])
    if offset is not Offset.STREAMED:
        return own(*args, **kwargs)
    padding, past, tokens = kwargs.get("attention_mask"), kwargs["q_offset"], kwargs["q_length"]
    if kwargs.get("mask_function", causal_mask_function) is not causal_mask_function:
        whole = {"q_offset": int(past), "kv_length": int(past) + tokens, "kv_offset": 0}
        skips = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        return sdpa_mask(**kwargs | whole | skips).to(_OVERLAID)
    if padding is None:
        return torch.empty(kwargs["batch_size"], 1, 1, 0, dtype=_PADDING, device=kwargs["device"])
    if isinstance(past, Tensor):  # only the new tokens, so that a graph's shapes stay fixed
        padding = padding.index_select(1, past + torch.arange(tokens, device=padding.device))
    elif padding.shape[1] < past + tokens:
        raise ValueError(
            f"attention_mask covers {padding.shape[1]} positions, but the cache holds {past} and "
            f"the call adds {tokens}; pass a mask for all of them"
        )
    else:
        padding = padding[:, : past + tokens]
    return padding[:, None, None].to(_PADDING)


def plan_for(mask: Any, handle: Handle, queries: int) -> MaskPlan:
    """Reads the mask of a pass. A decode step does not wait for the device here."""
    passes, k = handle.passes, handle.kv[0]
    batch, _, tokens, _ = k.shape
    brief = isinstance(mask, Tensor) and mask.dtype == _PADDING and mask.shape[1:3] == (1, 1)
    if mask is None or (brief and not mask.shape[3]):
        real = None
    elif brief:
        real = mask[:, 0, 0].to(k.device, torch.bool).expand(batch, -1)
    else:
        return _plan_spelled_out(mask, handle, queries)
    if passes.in_graph:
        return MaskPlan(None if real is None else real[:, -tokens:])
    wait = tokens > MAX_QUERIES or passes.prompting or (tokens > 1 and k.is_cpu)
    return _plan(real, handle, queries, wait)


def _plan(real: Tensor | None, handle: Handle, queries: int, wait: bool) -> MaskPlan:
    """`real` is None, or bool [batch, n] for the new tokens or for all."""
    layer, passes, (batch, _, tokens, _) = handle.layer, handle.passes, handle.kv[0].shape
    past = layer.length
    if real is None:
        if past and layer.padded and passes.noticed(~layer.real().all(), wait):
            raise refusal(passes.model_type, _CHANGED, "pass attention_mask in every call")
        return MaskPlan()
    whole = real.shape[1] >= past + tokens
    comparable = whole and past and batch == layer.batch
    if comparable and passes.noticed((real[:, :past] != layer.real()).any(), wait):
        raise refusal(passes.model_type, _CHANGED, "keep it as it was, or reset the cache")
    real = real[:, : past + tokens]
    padding = real[:, -tokens:]
    if wait and padding.all():
        return MaskPlan()
    if wait and whole and (ended := real.any(1) & ~real[:, -1]).any():
        # `generate` takes a right-padded row's first token from its last, padded query.
        dense = torch.nn.functional.pad(ended[:, None], (queries - 1, 0))
        return MaskPlan(padding, dense, real[:, None, None])
    return MaskPlan(padding)


@torch.compiler.disable
def _plan_spelled_out(mask: Any, handle: Handle, queries: int) -> MaskPlan:
    """A caller's mask may say only causality and padding. A model's own may show a query more."""
    batch, _, context, _ = handle.shape
    custom = refusal(handle.passes.model_type, "it has a custom attention mask")
    if not isinstance(mask, Tensor) or mask.dim() != 4 or mask.shape[-1] < context:
        raise custom
    overlaid, mask = mask.dtype == _OVERLAID, mask[..., :context].to(handle.device)
    if mask.is_floating_point():
        if not ((mask == 0) | (mask <= -1e4)).all():
            raise custom
        mask = mask == 0
    mask = mask.bool().expand(batch, -1, queries, -1)
    real, positions = mask[:, :1, -1:], torch.arange(context, device=mask.device)
    causal = (positions <= positions[-queries:, None]) & real
    # What a padded query sees does not matter, but it must not be a real one hidden from the last.
    sees_itself = mask[..., -queries:].diagonal(0, 2, 3)
    idle = ~real[:, :, 0, -queries:] & (~sees_itself | mask.all(3))
    differs = ((mask != causal).any(3) & ~idle).any(1)
    plan = _plan(real[:, 0, 0], handle, queries, wait=True)
    if not differs.any():
        return plan
    if not overlaid or (causal & ~mask).any():
        raise custom
    return MaskPlan(plan.padding, differs if plan.dense is None else differs | plan.dense, mask)
