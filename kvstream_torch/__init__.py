"""A KV cache that lives in RAM and streams its hot pages to the device.

The names in `__all__` are the supported interface. They load on first use, so that replay and
`--help` need neither torch nor transformers.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._hf.cache import StreamingCache
    from ._measure.evaluate import evaluate
    from ._measure.plan import plan
    from ._run.switch import enable
    from ._stream.stream import KVStream
    from ._traces.dump import dump_kv_select
    from ._traces.report import replay
    from ._traces.trace import read_trace
    from ._vllm.arguments import vllm_args

__all__ = [
    "KVStream",
    "StreamingCache",
    "dump_kv_select",
    "enable",
    "evaluate",
    "plan",
    "read_trace",
    "replay",
    "vllm_args",
]

_HOMES = {
    "KVStream": "._stream.stream",
    "StreamingCache": "._hf.cache",
    "dump_kv_select": "._traces.dump",
    "enable": "._run.switch",
    "evaluate": "._measure.evaluate",
    "plan": "._measure.plan",
    "read_trace": "._traces.trace",
    "replay": "._traces.report",
    "vllm_args": "._vllm.arguments",
    # For vLLM's --worker-cls and --middleware. Importing them needs vLLM.
    "VllmGuard": "._vllm.guard",
    "VllmMetrics": "._vllm.metrics",
    "VllmWorker": "._vllm",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return __all__
