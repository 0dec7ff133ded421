"""What kvstream bench prints."""

from typing import Any

from .output import note, print_table

_MIB = 2**20
_STEP = {  # heading: (key, unit, style)
    "ms/token": ("ms_per_token", 1, ".2f"),
    "x first": ("over_first", 1, ".2f"),
    "x empty": ("over_empty", 1, ".2f"),
    "prefill s": ("prefill_s", 1, ".2f"),
    "device MiB": ("device_bytes", _MIB, ",.1f"),
    "RAM MiB": ("host_bytes", _MIB, ",.1f"),
    "GB/s": ("gb_per_s", 1, ".1f"),
    "hit rate": ("hit_rate", 1, ".1%"),
    "cells": ("cells", 1, ",.0f"),
}
_JOB = {
    "chunk": ("chunk", 1, ",.0f"),
    "first token s": ("first_token_s", 1, ".2f"),
    "ms/token": _STEP["ms/token"],
    "x empty": _STEP["x empty"],
    "total s": ("total_s", 1, ".2f"),
    "peak device MiB": ("peak_device_bytes", _MIB, ",.0f"),
    "peak RAM MiB": ("peak_host_bytes", _MIB, ",.0f"),
    "prefill cells": ("prefill_cells", 1, ",.0f"),
    "cells": _STEP["cells"],
}


def note_row(row: dict[str, Any]) -> None:
    """At once, so that a run that is stopped has not been in vain."""
    figures = ", ".join(f"{heading} {text}" for heading, text in _figures(row).items() if text)
    note(f"{row['cache']} at {row['context']:,}: {row['skipped'] or figures}")


def print_bench(result: dict[str, Any]) -> None:
    print("{subject} in {dtype}, on {hardware}".format(**result))
    if result["floor_ms"]:
        print(f"The floor, with an empty context: {result['floor_ms']:.2f} ms a token")
    timed = [row for row in result["rows"] if not row["skipped"]]
    first = {row["context"]: row["ms_per_token"] for row in reversed(timed)}
    lines = [
        {"cache": row["cache"], "context": f"{row['context']:,}"}
        | _figures(row | {"over_first": row["ms_per_token"] / first[row["context"]]})
        for row in timed
    ]
    if lines:
        header = [heading for heading in lines[0] if any(line[heading] for line in lines)]
        print()
        print_table(header, ([line[heading] for heading in header] for line in lines))
    print()
    for row in result["rows"]:
        if row["skipped"]:
            print("Skipped {cache} at {context:,}: {skipped}".format(**row))
    for text in result["notes"]:
        print(f"Note: {text}")


def _figures(row: dict[str, Any]) -> dict[str, str | None]:
    if row["empty_ms"]:
        row = row | {"over_empty": row["ms_per_token"] / row["empty_ms"]}
    return {
        heading: None if row.get(key) is None else format(row[key] / unit, style)
        for heading, (key, unit, style) in (_JOB if "total_s" in row else _STEP).items()
    }
