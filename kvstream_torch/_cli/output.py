"""What the commands print: results on stdout, notes and progress on stderr."""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Spells out what a terminal would obey, and what its encoding lacks."""
    text = _CONTROLS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def one_line(message: object) -> str:
    return " ".join(str(message).split("\n")).strip()


def note(message: str) -> None:
    print(f"kvstream: {printable(message)}", file=sys.stderr, flush=True)


def print_json(result: dict[str, Any]) -> None:
    print(json.dumps(result), flush=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], labels: int = 1) -> None:
    """The first `labels` columns are text, and the others numbers. None prints as a dash."""
    lines = [["-" if cell is None else str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = enumerate(zip(line, widths, strict=True))
        print("  ".join(f"{cell:{'<' if i < labels else '>'}{n}}" for i, (cell, n) in cells))


def shown(value: float | None, style: str) -> str | None:
    return None if value is None else format(value, style)


def mib(size: float) -> str:
    return f"{size / 2**20:,.1f}"


def gib(size: float) -> str:
    return f"{size / 2**30:,.2f}"


def progress(label: str, total: int | None, unit: str = "token") -> Any:
    """A bar that appears once the work has taken a second, and is sparing with a log file."""
    from tqdm import tqdm

    return tqdm(
        desc=label,
        total=total,
        unit=unit,
        unit_scale=unit == "lookup",
        delay=1,
        mininterval=0.2 if sys.stderr.isatty() else 5,
    )
