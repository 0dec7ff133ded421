"""The first forward call that `generate` makes, which holds the whole prompt."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._hf.traits import CACHE_KEYWORDS, Traits

_INPUTS = ("input_ids", "inputs_embeds")  # [batch, tokens, ...]
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")  # [batch, tokens]
_POSITIONS = ("position_ids", "cache_position")  # [..., tokens]
_SETTINGS = (*CACHE_KEYWORDS, "use_cache", "return_dict", "logits_to_keep")


class PromptCall:
    def __init__(self, kwargs: dict[str, Any]) -> None:
        self.kwargs = kwargs
        self._given = {name: value for name, value in kwargs.items() if _is_given(value)}
        inputs = next((self._given[name] for name in _INPUTS if name in self._given), None)
        self.rows: int = 0 if inputs is None else inputs.shape[0]
        self.length: int = 0 if inputs is None else inputs.shape[1]
        self._device = None if inputs is None else inputs.device

    @property
    def can_split(self) -> bool:
        """Not with an image, whose tokens may see each other, nor with any unknown argument."""
        known = {*_INPUTS, *_TOKEN_TYPES, *_POSITIONS, *_SETTINGS, "attention_mask"}
        mask = self._given.get("attention_mask")
        plain = mask is None or (
            isinstance(mask, Tensor) and mask.shape == (self.rows, self.length)
        )
        typed = any(self._given[name].any() for name in _TOKEN_TYPES if name in self._given)
        return bool(self.length) and self._given.keys() <= known and plain and not typed

    def real(self) -> Tensor:
        """bool [rows, length], False for padding."""
        mask = self._given.get("attention_mask")
        if isinstance(mask, Tensor) and mask.shape == (self.rows, self.length):
            return mask.bool()
        return torch.ones(self.rows, self.length, dtype=torch.bool, device=self._device)

    def padding(self, rows: int) -> int:
        """Positions of padding in the caller's `rows`, which `generate` may have repeated."""
        return int((~self.real()).sum()) * rows // self.rows if self.rows else 0

    def prompts(self, traits: Traits, stateful: bool) -> list[np.ndarray] | None:
        """Each row's ids without its padding, if they alone make its prompt and no row ends in
        padding. To a sliding or recurrent layer, padding between tokens counts too."""
        given, real = self._given, self.real()
        embeds_types = "token_type_ids" in given and not traits.takes_images
        if "inputs_embeds" in given or embeds_types or not real[:, -1].all():
            return None
        if stateful and (real[:, :-1] & ~real[:, 1:]).any():
            return None
        counted = real.cumsum(1) - 1
        positions = given.get("position_ids", torch.arange(self.length, device=real.device))
        if ((positions != counted) & real).any():
            return None
        rows = zip(given["input_ids"].cpu(), real.cpu(), strict=True)
        return [ids[is_real].numpy().astype(np.int32) for ids, is_real in rows]

    def part(self, start: int, end: int, logits: bool = True) -> dict[str, Any]:
        """The arguments for those tokens, once the earlier ones are cached."""
        part = dict(self.kwargs)
        if not logits and "logits_to_keep" in part:
            part["logits_to_keep"] = 1
        for name, value in self._given.items():
            if name in _INPUTS or name in _TOKEN_TYPES:
                part[name] = value[:, start:end]
            elif name == "attention_mask":
                part[name] = value[:, :end]
            elif name == "position_ids":
                part[name] = value[..., start:end]
            elif name == "cache_position":
                part[name] = value[start:end]
        return part


def _is_given(value: Any) -> bool:
    return not (value is None or value is False or (isinstance(value, dict) and not value))
