from torch import Tensor

from ..buffers import StoreBuffers
from ..layout import GROUP
from .codec import encode_groups


def seal(store: StoreBuffers, row: int, first: int, kv: Tensor) -> None:
    """Quantises kv [H, 2, n * GROUP, width] into the row's groups from `first` on."""
    for offset, cells in enumerate(kv.cpu().split(GROUP, dim=2)):
        group = store.groups[row][first + offset]
        pages, header = encode_groups(store.layout, cells.transpose(0, 1))
        group.pages.copy_(pages)
        group.header.copy_(header)
