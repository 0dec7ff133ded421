"""What each backend implements. Its kernels tell these cases apart by elimination, so a new codec,
sketch or policy would act as an old one; it is refused until the backend lists it here."""

from typing import NamedTuple

from .layout import BF16, FP8, FP16, INT8, NO_SKETCH, Q4, TWO_BIT, Layout
from .policy import CLOCK, FORECAST, LRFU


class Support(NamedTuple):
    codecs: tuple[int, ...]
    sketches: tuple[int, ...]
    policies: tuple[int, ...]


_COMMON = Support(
    codecs=(FP16, BF16, FP8, INT8, Q4),
    sketches=(NO_SKETCH, TWO_BIT),
    policies=(CLOCK, LRFU, FORECAST),
)
SUPPORT = {"reference": _COMMON, "cpu": _COMMON, "triton": _COMMON}


def check_support(backend: str, layout: Layout, policy: int) -> None:
    support = SUPPORT[backend]
    for option, known in (
        ("format", {layout.key_codec, layout.value_codec} <= {*support.codecs}),
        ("selector", layout.sketch in support.sketches),
        ("evict", policy in support.policies),
    ):
        if not known:
            raise ValueError(
                f"backend {backend!r} has no kernels for this value of {option}; choose another "
                "value, or another backend"
            )
