"""Our settings, and how they travel among vLLM's engine arguments."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from .._base.advice import setting
from .._base.files import StrPath
from .._base.options import Options, parse_bytes
from .plugin import check_release

KEY = "kvstream"  # in vLLM's additional_config
WORKER = "kvstream_torch.VllmWorker"
_OUR_FLAGS = {"max_model_len": "--context"}


@dataclass(frozen=True)
class Settings:
    options: Options
    has_resident: bool  # or else we choose it
    ram: int | None  # bytes, for all the ranks on a machine
    dump_kv_select: str | None

    @classmethod
    def parse(cls, given: object) -> "Settings":
        if not isinstance(given, Mapping):
            raise ValueError(
                f'additional_config["{KEY}"] must map our options to their values, as in '
                f'{{"ram": "64g"}}; it is {given!r}'
            )
        rest = dict(given)
        ram, trace = rest.pop("ram", None), rest.pop("dump_kv_select", None)
        if not isinstance(trace, str | os.PathLike | None):
            raise ValueError(f"dump_kv_select must be a path, not {trace!r}")
        if rest.get("resident") is None:
            rest.pop("resident", None)
        options = Options.parse(**rest)
        if options.selector is None:
            raise ValueError(
                f"{setting('selector', 'none')} needs a model's own indexer, which vLLM withholds"
            )
        return cls(
            options,
            "resident" in rest,
            None if ram is None else parse_bytes("ram", ram),
            None if trace is None else os.path.abspath(os.path.expanduser(trace)),
        )


def vllm_setting(name: str) -> str:
    """How advice names one of vLLM's engine arguments: as it is, or in a command as a flag."""
    return name if setting(name) == name else _OUR_FLAGS.get(name, setting(name))


def vllm_args(
    *, ram: int | str | None = None, dump_kv_select: StrPath | None = None, **options: Any
) -> dict[str, Any]:
    """Engine arguments that make vLLM stream its cache: `LLM(model, **vllm_args(ram="64g"))`.

    `ram` limits the pages in RAM, over all ranks on a machine; the default is most of what is
    free. `dump_kv_select` names a trace to write. `options` are those of `StreamingCache`.
    """
    settings = Settings.parse({"ram": ram, "dump_kv_select": dump_kv_select, **options})
    if find_spec("vllm"):
        check_release()
    parsed = {"ram": settings.ram, "dump_kv_select": settings.dump_kv_select}
    given = {name: value for name, value in parsed.items() if value is not None}
    names = (name for name in options if name != "resident" or settings.has_resident)
    given |= {name: getattr(settings.options, name) for name in names}
    return {"worker_cls": WORKER, "additional_config": {KEY: given}}
