import torch
from torch import Tensor

from ..buffers import StoreBuffers
from ..layout import GROUP, NO_SKETCH, Layout
from .codec import decode_pages, key_moments

_SHIFTS = 2 * torch.arange(4)  # of cells 0 to 15, 16 to 31 and so on, within a byte


def sketch(store: StoreBuffers, row: int, first: int, count: int) -> None:
    """Summarises the stored keys of `count` groups, so that a saved cache needs no sketch."""
    layout = store.layout
    if layout.sketch == NO_SKETCH:
        return
    for group in store.groups[row][first : first + count]:
        digests = group.digest.cpu().repeat_interleave(layout.group_pages, 0)
        keys = decode_pages(layout, group.pages.flatten(0, 1), digests)[0]
        keys = keys.reshape(-1, GROUP, layout.width)
        mean, deviation = key_moments(layout, keys, group.pages[:, 0], group.digest.cpu())
        # Steps of one deviation are within 1% of the best 2-bit quantiser of a Gaussian.
        codes = sum((keys - mean >= step * deviation).int() for step in (-1, 0, 1))
        cells = torch.as_tensor(codes).reshape(len(keys), 4, 16, -1, 4)
        packed = (cells << _SHIFTS[:, None, None, None]).sum(1).to(torch.uint8)
        parts = [mean.half(), deviation.half(), packed.transpose(1, 2)]
        heads = len(group.digest)
        parts = [part.flatten().view(torch.uint8).view(heads, -1) for part in parts]
        group.digest[:, layout.sketch_at :] = torch.cat(parts, 1)


def unpack_two_bit(layout: Layout, sketches: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Mean and deviation [..., 1, width], and codes [..., width, GROUP], all float32."""
    header = sketches[..., None, : 4 * layout.width].view(torch.half).float()
    mean, deviation = header.chunk(2, -1)
    packed = sketches[..., 4 * layout.width :].unflatten(-1, (-1, 16, 4)).mT.flatten(-3, -2)
    codes = packed[..., None, :] >> _SHIFTS.to(packed)[:, None] & 3
    return mean, deviation, codes.flatten(-2).float()
