"""What select hooks see."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from ..kernels.buffers import Selection


@dataclass(frozen=True)
class SelectedPages:
    """One resolve call, as a hook sees it. The tensors are in RAM, and the hook may keep them."""

    pages: Tensor  # int32 [batch, kv_heads, most]: ascending, then -1
    weights: Tensor  # float32, the same shape: the selector's weights, then 0
    counts: Tensor  # int32 [batch, kv_heads]


Hook = Callable[[SelectedPages], None]


def call_hooks(hooks: Collection[Hook], selection: Selection) -> None:
    """Shows them the selection, unless it names no page. This waits for the device."""
    call = selection.call
    counts = call.counts.to("cpu", copy=True)
    if not (most := int(counts.max())):
        return
    present = torch.arange(most, device=call.pages.device) < call.counts[..., None]
    pages = call.pages[..., :most].where(present, -1)
    weights = call.weights.gather(2, pages.clamp(min=0).long()).where(present, 0)
    selected = SelectedPages(pages.cpu(), weights.cpu(), counts)
    for hook in list(hooks):
        hook(selected)
