"""vLLM's Qwen3.5 imports torchvision, whose wheel does not load beside a CPU build of torch."""

import sys
from importlib.machinery import ModuleSpec
from unittest.mock import MagicMock

from transformers.utils import is_torchvision_available

MODULES = (
    "",
    ".transforms",
    ".transforms.v2",
    ".transforms.v2.functional",
    ".transforms.functional",
)


def install():
    if not is_torchvision_available():  # transformers remembers this answer
        for name in (f"torchvision{module}" for module in MODULES):
            sys.modules[name] = MagicMock(__spec__=ModuleSpec(name, None), __path__=[])
