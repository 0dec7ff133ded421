"""What the layers need to know about one call of the model over several sequences."""

from typing import NamedTuple, NoReturn

from torch import Tensor

from ..._stream.packed import PackedCache
from ..._stream.pass_plan import PassPlan


class RowCall(NamedTuple):
    """One of three layouts:

    | Layout | `positions` | `past` |
    |---|---|---|
    | a step: a token or a draft for each row | [rows, width] | None |
    | a chunk of one row's prompt | [1, tokens] | that row's length |
    | packed: any rows' tokens side by side, if no layer slides or recurs | [1, tokens] | None |
    """

    positions: Tensor
    places: slice = slice(0, 1)  # where the rows lie in the sliding and recurrent layers
    past: int | None = None
    packed: tuple[PackedCache, PassPlan] | None = None  # None in a trial, which attends to nothing

    @property
    def length(self) -> "int | NoLength":
        return NoLength() if self.past is None else self.past


class NoLength:
    """The cache's length, to a model. The sequences have no common one, so any use of it raises."""

    def __bool__(self, *other: object) -> NoReturn:
        raise TypeError("it asks its cache for one length")

    __eq__ = __add__ = __radd__ = __index__ = __gt__ = __bool__
