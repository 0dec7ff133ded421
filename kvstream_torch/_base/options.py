"""The options that KVStream, StreamingCache and the commands share, and their checks."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass, field, fields
from enum import Flag, auto
from fractions import Fraction
from numbers import Integral, Real
from typing import Any

from ..kernels.layout import FORMATS, SELECTORS, Layout, make_layout, round_up
from ..kernels.policy import POLICIES
from ..kernels.rule import Rule, make_rule

BACKENDS = ("auto", "triton", "cpu", "reference")
PREFILLS = ("sparse", "dense", "stepwise")
PAGES = (4, 8, 16, 32, 64)
MIN_BUDGET = 256
MAX_SIZE = 2**30  # kernels count cells in int32
REUSE_DEVICE = "512m"  # the device memory that kept prompts may hold, by default
SEEDS = range(-(2**63), 2**64)  # what torch.manual_seed takes
REMOVED = {  # options, and why there is nothing to choose
    "tail": "a sample of the light pages always stands for them",
    "scan": "the scan chooses its own passes",
}


class Affects(Flag):
    """What an option changes."""

    BYTES = auto()  # how pages are stored, so a saved cache fixes it
    ATTENTION = auto()  # which cells a query attends to, and so the keys of later layers
    DECODING = auto()  # the same, but not in sparse prefill
    POOL = auto()  # only speed and device memory
    KERNELS = auto()  # only which kernels run, so no file records it
    OUTPUT = BYTES | ATTENTION | DECODING


def _option(default: Any, affects: Affects) -> Any:
    return field(default=default, metadata={"affects": affects})


@dataclass(frozen=True)
class Options:
    format: str = _option("int8", Affects.BYTES)
    resident: int = _option(32768, Affects.POOL)
    evict: str = _option("clock", Affects.POOL)
    half_life: float = _option(64.0, Affects.POOL)
    budget: int | None = _option(8192, Affects.ATTENTION)
    selector: str | None = _option("sketch", Affects.ATTENTION)
    stickiness: float = _option(4.0, Affects.DECODING)
    page: int = _option(16, Affects.BYTES)
    backend: str = _option("auto", Affects.KERNELS)
    prefill: str = _option("sparse", Affects.ATTENTION)
    threshold: float = _option(2e-4, Affects.ATTENTION)

    @classmethod
    def parse(cls, **given: Any) -> "Options":
        """Checks and normalises options, given as values or as people type them."""
        names = [each.name for each in fields(cls)]
        for name in given.keys() - names:
            if name in REMOVED:
                raise ValueError(
                    f"the option {name!r} has been removed, since {REMOVED[name]}; leave it out"
                )
            raise ValueError(f"unknown option {name!r}; the options are {', '.join(names)}")
        raw = cls(**given)
        page = parse_size("page", raw.page)
        if page not in PAGES:
            raise ValueError(f"page must be one of {', '.join(map(str, PAGES))}, not {page}")
        if _is_word(raw.selector, "minmax"):
            raise ValueError(
                "the selector 'minmax' has been removed, since it lost facts; use 'sketch'"
            )
        format = "q4" if _is_word(raw.format, "q4_0") else raw.format
        dense = raw.budget is None or _is_word(raw.budget, "all", "none")
        unselected = raw.selector is None or _is_word(raw.selector, "none")
        return cls(
            format=parse_choice("format", format, FORMATS),
            resident=round_up(parse_size("resident", raw.resident), page),
            evict=parse_choice("evict", raw.evict, POLICIES),
            half_life=parse_number("half_life", raw.half_life, 1e-3, 1e9),
            budget=None if dense else parse_size("budget", raw.budget, MIN_BUDGET),
            selector=None if unselected else parse_choice("selector", raw.selector, SELECTORS),
            stickiness=parse_number("stickiness", raw.stickiness, 1, 1e6),
            page=page,
            backend=parse_choice("backend", raw.backend, BACKENDS),
            prefill=parse_choice("prefill", raw.prefill, PREFILLS),
            threshold=parse_number("threshold", raw.threshold, 0, 1),
        )

    def affecting(self, what: Affects) -> dict[str, Any]:
        """The options that change any of that, with their values."""
        names = (each.name for each in fields(self) if each.metadata["affects"] & what)
        return {name: getattr(self, name) for name in names}

    @property
    def slots(self) -> int:
        return self.resident // self.page

    @property
    def limit(self) -> int:
        """The budget that our own selector must keep to; 0 when it has nothing to weigh."""
        return self.budget if self.budget and self.selector else 0

    def rule(self, layout: Layout) -> Rule:
        forecast = self.evict == "forecast"
        return make_rule(layout, self.limit, self.stickiness, self.threshold, forecast)

    def layout(self, head_dim: int, latent: int = 0) -> Layout:
        selector = self.selector if self.limit else None
        return make_layout(head_dim, self.format, self.page, selector, latent)


def parse_size(name: str, value: object, least: int = 1, most: int = MAX_SIZE) -> int:
    """A whole number, or text such as '32k' (k is 1024, m is 1024 k, and so on to g and t)."""
    size = None
    if isinstance(value, str):
        if match := re.fullmatch(r"(-?\d{1,18}(?:\.\d+)?) ?([kmgt]?)", value.strip().lower()):
            number = Fraction(match[1]) * 1024 ** " kmgt".index(match[2] or " ")
            size = int(number) if match[2] or number.denominator == 1 else None
    elif isinstance(value, Integral) and not isinstance(value, bool):
        size = int(value)
    if size is None:
        raise ValueError(f"{name} must be a whole number such as 4096 or 32k, not {value!r}")
    if not least <= size <= most:
        bound = f"at least {least}" if size < least else f"at most {most}"
        raise ValueError(f"{name} must be {bound}, not {value}")
    return size


def parse_bytes(name: str, value: object) -> int:
    """A size in bytes, which may also be written '24GB' or '24 GiB'. Both mean '24g'."""
    if isinstance(value, str):
        value = re.sub(r"(?i)(?<=[kmgt])i?b$|(?<=\d) ?b$", "", value.strip())
    return parse_size(name, value, least=0, most=2**60)


def parse_number(name: str, value: object, least: float, most: float) -> float:
    number = math.nan
    if isinstance(value, Real | str) and not isinstance(value, bool):
        try:
            number = float(value)
        except (ValueError, OverflowError):
            number = math.nan
    if not least <= number <= most:
        raise ValueError(f"{name} must be a number from {least:g} to {most:g}, not {value!r}")
    return number


def parse_choice(name: str, value: object, choices: Collection[str]) -> str:
    if not _is_word(value, *choices):
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
    return str(value).strip().lower()


def _is_word(value: object, *words: str) -> bool:
    return isinstance(value, str) and value.strip().lower() in words
