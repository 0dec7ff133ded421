"""The cache as an attention backend of vLLM. No other folder imports vLLM."""

from typing import Any

from .plugin import check_release


def __getattr__(name: str) -> Any:
    """Checks the release before the worker's imports can fail on another."""
    if name != "VllmWorker":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    check_release()
    from .worker import VllmWorker

    return VllmWorker
