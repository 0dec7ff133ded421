"""What the layers of one cache know about the forward pass that they are in."""

import weakref
from typing import Any

from torch import Tensor


class Passes:
    def __init__(self, model_type: str) -> None:
        self.model_type = model_type
        self.attended: set[int] = set()  # attention layers that this pass has reached
        self.recurred: set[int] = set()  # and recurrent ones
        self.advanced = False  # whether a streamed layer has stored this pass's tokens
        self._mask: tuple[weakref.ref[Tensor], int, Tensor] | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Passes":
        copy = Passes(self.model_type)
        copy.attended, copy.recurred = set(self.attended), set(self.recurred)
        copy.advanced = self.advanced
        return copy

    def clear(self) -> None:
        self.attended.clear()
        self.recurred.clear()
        self.advanced, self._mask = False, None

    def checked_padding(self, mask: Tensor, context: int) -> Tensor | None:
        """Checking a mask waits for the device, so the first layer does it for all."""
        if self._mask and self._mask[0]() is mask and self._mask[1] == context:
            return self._mask[2]
        return None

    def remember(self, mask: Tensor, context: int, padding: Tensor) -> None:
        self._mask = weakref.ref(mask), context, padding
