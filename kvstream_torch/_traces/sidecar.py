"""The JSON file beside a trace, which describes the pools that made it."""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path

from .._base.files import StrPath, atomic_write
from .._base.options import parse_number, parse_size

_VERSION = 1
_MAX_BYTES = 2**26
_POOL = ("pool", "layer", "sequence", "head")


@dataclass
class Sidecar:
    page: int  # cells
    bytes_per_page: int
    slots: int
    evict: str
    half_life: float
    rank: int = 0
    events: dict[str, int] = field(default_factory=dict)  # what the trace cannot express
    pools: list[dict[str, int]] = field(default_factory=list)


def sidecar_path(trace: StrPath) -> Path:
    return Path(f"{os.path.expanduser(trace)}.json")


def write_sidecar(trace: StrPath, sidecar: Sidecar) -> None:
    with atomic_write(sidecar_path(trace)) as file:
        file.write(json.dumps({"version": _VERSION} | asdict(sidecar)).encode() + b"\n")


def read_sidecar(trace: StrPath) -> Sidecar | None:
    if (path := _find(sidecar_path(trace))) is None:
        return None
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise ValueError("it is too large")
        return _parse(json.loads(path.read_bytes()))
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"{path} is not a usable sidecar: {error}; mend it, or remove it and give the sizes "
            "of the pool and its pages yourself"
        ) from None


def _find(path: Path) -> Path | None:
    """A copy by way of Windows or a memory stick may end in .JSON."""
    return next(filter(Path.is_file, (path, path.with_suffix(".JSON"))), None)


def _parse(fields: object) -> Sidecar:
    if not isinstance(fields, dict):
        raise ValueError("it is not a JSON object")
    if parse_size("version", fields.get("version", _VERSION)) > _VERSION:
        raise ValueError(f"its version is {fields['version']}, which needs a newer kvstream-torch")
    events, pools = fields.get("events", {}), fields.get("pools", [])
    if not isinstance(events, dict) or not isinstance(pools, list):
        raise ValueError("events must be an object, and pools a list")
    if not all(isinstance(pool, dict) for pool in pools):
        raise ValueError("each pool must be an object")
    return Sidecar(
        page=parse_size("page", fields.get("page")),
        bytes_per_page=parse_size("bytes_per_page", fields.get("bytes_per_page")),
        slots=parse_size("slots", fields.get("slots")),
        evict=str(fields.get("evict", "clock")),
        half_life=parse_number("half_life", fields.get("half_life", 64), 1e-3, 1e9),
        rank=parse_size("rank", fields.get("rank", 0), least=0),
        events={name: parse_size("an event count", n, least=0) for name, n in events.items()},
        pools=[{key: parse_size(key, pool.get(key), least=0) for key in _POOL} for pool in pools],
    )
