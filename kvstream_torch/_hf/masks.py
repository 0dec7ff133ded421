"""Attention masks. Causal attention needs only the padding, so no queries x context is built."""

from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function, sdpa_mask

_PADDING = torch.uint8  # marks our [batch, 1, 1, context] mask, which leaves causality implied


def make_mask(**kwargs: Any) -> Tensor | None:
    """The mask function that is registered with transformers."""
    padding, context = kwargs.get("attention_mask"), kwargs["kv_length"]
    offset = kwargs.get("q_offset", 0)
    plain = (
        kwargs.get("mask_function", causal_mask_function) is causal_mask_function
        and not kwargs.get("kv_offset")
        and isinstance(offset, int)
        and offset + kwargs["q_length"] == context
        and (padding is None or padding.shape[-1] >= context)
    )
    if not plain:
        return sdpa_mask(
            **kwargs | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        )
    if padding is None or (not torch.compiler.is_compiling() and padding.all()):
        return None
    return padding[:, None, None, :context].to(_PADDING)


def causal(queries: int, context: int, device: torch.device) -> Tensor:
    """The queries are the last positions."""
    positions = torch.arange(context, device=device)
    return positions <= positions[context - queries :, None]


def spelled_out(mask: Tensor | None, queries: int, context: int, device: torch.device) -> Tensor:
    """The mask that transformers would have made, for an ordinary cache."""
    if mask is not None and mask.dtype != _PADDING:
        return mask
    triangle = causal(queries, context, device)[None, None]
    return triangle if mask is None else triangle & mask.bool()


def padding_of(mask: Tensor, batch: int, queries: int, context: int) -> Tensor | None:
    """bool [batch, context], or None if the mask says more than causality and padding."""
    if not isinstance(mask, Tensor) or mask.dim() != 4 or mask.shape[-1] < context:
        return None
    mask = mask[..., :context]
    if mask.dtype == _PADDING and mask.shape[1:3] == (1, 1):
        return mask[:, 0, 0].bool().expand(batch, -1)
    if mask.is_floating_point():
        if not ((mask == 0) | (mask <= -1e4)).all():
            return None
        mask = mask == 0
    mask = mask.bool()
    real = mask[:, :1, -1:]
    expected = causal(queries, context, mask.device) & real
    # What a padded query sees does not matter, but it must not be a real one hidden from the last.
    idle = ~real[..., context - queries :].mT
    sees_itself = mask.expand(-1, -1, queries, -1)[..., context - queries :].diagonal(0, 2, 3)
    idle = idle & (~sees_itself[..., None] | mask.all(-1, keepdim=True))
    return real[:, 0, 0].expand(batch, -1) if ((mask == expected) | idle).all() else None
