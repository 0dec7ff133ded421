"""Two simulated GPUs. docs/simulated-gpu.md says how to use them.

Importing this changes nothing. `install` cannot be undone, so it needs a process of its own.
"""

import os

from .state import BreachError, card

__all__ = ["BreachError", "card", "install"]


def install():
    """Makes CUDA available. Call it before anything imports Triton or transformers."""
    os.environ.pop("TRITON_INTERPRET", None)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # a real GPU stays out of it
    import torch._dynamo  # noqa: F401 (on import it would ask CUDA's C module for things)

    from . import api, launches, operators

    for part in (api, operators, launches):
        part.install()
    card.installed = True
