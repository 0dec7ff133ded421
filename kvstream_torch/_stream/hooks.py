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


def call_hooks(hooks: Collection[Hook], selection: Selection, rows: int) -> None:
    """Shows them the selection, unless it names no page. This waits for the device."""
    call = selection.call
    counts = call.counts.to("cpu", copy=True)
    if not (most := int(counts.max())):
        return
    present = torch.arange(most, device=call.pages.device) < call.counts[..., None]
    pages = call.pages[..., :most].where(present, -1)
    weights = call.weights.gather(2, pages.clamp(min=0).long()).where(present, 0)
    live = counts.any(1)  # an idle entry names a row that another may be using
    places = selection.step.entries[:, 0].cpu()[live].long()
    by_row = (
        part.new_full((rows, *part.shape[1:]), absent).index_copy_(0, places, part[live])
        for part, absent in ((pages.cpu(), -1), (weights.cpu(), 0), (counts, 0))
    )
    selected = SelectedPages(*by_row)
    for hook in list(hooks):
        hook(selected)
