"""Latent attention: one short vector a token, from which a matrix makes every head's key and value.

    stored key:  latent | zeros | rotated channels, which all heads share
    head's key:  to_keys @ latent | the rotated channels
    its value:   to_values @ latent

Since q . (M @ latent) = (q @ M) . latent, the matrices can move to the query and to the output.
In that *absorbed* form the kernels attend to the stored keys themselves.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..kernels.layout import SCALE_BLOCK, round_up


def key_size(latent: int, rotated: int) -> int:
    """The two parts differ in scale, so the zeros keep them in separate blocks of the quantiser."""
    return round_up(latent, SCALE_BLOCK) + rotated if rotated else latent


def joined(latent: Tensor, rotated: Tensor) -> tuple[Tensor, Tensor]:
    """The keys and values that a stream takes."""
    size = latent.shape[-1]
    gap = key_size(size, rotated.shape[-1]) - size - rotated.shape[-1]
    keys = torch.cat([pad(latent, (0, gap)) if gap else latent, rotated], -1)
    return keys, keys[..., :size]


def parted(keys: Tensor, latent: int) -> tuple[Tensor, Tensor]:
    """The reverse of `joined`."""
    return keys[..., :latent], keys[..., round_up(latent, SCALE_BLOCK) :]


class Expansion(NamedTuple):
    """A layer's matrices. Queries that come with them are the model's own, not yet absorbed."""

    to_keys: Tensor  # [heads, a key's size without its rotated channels, latent]
    to_values: Tensor  # [heads, a value's size, latent]

    @classmethod
    def of(cls, to_keys: Tensor | None, to_values: Tensor | None) -> Self | None:
        return None if to_keys is None or to_values is None else cls(to_keys, to_values)

    def absorb(self, q: Tensor, key_size: int) -> Tensor:
        """[batch, heads, tokens, size], to the size of a stored key."""
        (_, own, latent), (batch, heads, tokens, size) = self.to_keys.shape, q.shape
        q = q.transpose(0, 1).flatten(1, 2)  # heads first, so that no matrix is copied for a batch
        absorbed = q.new_zeros(heads, batch * tokens, key_size)
        absorbed[..., :latent] = q[..., :own] @ self.to_keys
        absorbed[..., key_size - (size - own) :] = q[..., own:]
        return absorbed.unflatten(1, (batch, tokens)).transpose(0, 1)

    def project(self, mixed: Tensor) -> Tensor:
        """From latents [batch, tokens, heads, latent] to the values that they stand for."""
        values = mixed.flatten(0, 1).transpose(0, 1) @ self.to_values.mT
        return values.transpose(0, 1).unflatten(0, mixed.shape[:2])

    def keys(self, stored: Tensor, heads: slice) -> Tensor:
        """Some heads' keys [heads, cells, size], from stored keys [cells, size]."""
        latents, rotated = parted(stored, self.to_keys.shape[2])
        own = latents @ self.to_keys[heads].mT
        return torch.cat([own, rotated.expand(len(own), -1, -1)], 2)

    def values(self, stored: Tensor, heads: slice) -> Tensor:
        """Their values, likewise."""
        return stored[:, : self.to_values.shape[2]] @ self.to_values[heads].mT


def call_sizes(key_size: int, latent: int, expansion: Expansion | None) -> tuple[int, int]:
    """The size of one head's query, and of its output."""
    if expansion is None:
        return key_size, latent or key_size
    rotated = max(key_size - round_up(latent, SCALE_BLOCK), 0)
    return expansion.to_keys.shape[1] + rotated, expansion.to_values.shape[1]
