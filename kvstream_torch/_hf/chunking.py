"""Which models give the same result when a prompt arrives in several calls."""

import sys
from typing import Any


def why_not_in_chunks(model: Any) -> str | None:
    """In transformers these continue from a cached state only one token at a time. A longer call
    starts from an empty state, with any cache, and says nothing."""
    files = {sys.modules.get(type(part).__module__) for part in model.modules()}
    if any(hasattr(file, "mamba_selective_scan") for file in files):
        return "its Mamba-1 layers forget their state in a call of several tokens"
    if model.config.model_type == "recurrent_gemma":
        return "its convolutions forget their state in a call of several tokens"
    return None
