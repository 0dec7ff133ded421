"""The --device and --dtype flags."""

import platform
import re
from contextlib import suppress
from pathlib import Path

import torch

from .._base.options import parse_choice
from .._base.tensors import DTYPES

_SHORT_NAMES = {"fp32": "float32", "fp16": "float16", "half": "float16", "bf16": "bfloat16"}


def choose_device(name: str) -> torch.device:
    name = name.strip().lower()
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        raise ValueError(f"--device {name} is unknown; use cpu, cuda or cuda:N") from None
    if device.type != "cpu":
        module = getattr(torch, device.type, None)
        count = module.device_count() if hasattr(module, "device_count") else 0  # type: ignore[union-attr]
        if (device.index or 0) >= count:
            raise ValueError(
                f"--device {name} needs a GPU that PyTorch does not find (it sees {count}); use "
                "--device cpu, or install a PyTorch build for your GPU"
            )
    return device


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    name = name.strip().lower()
    name = parse_choice("--dtype", _SHORT_NAMES.get(name, name), ("auto", *DTYPES))
    if name != "auto":
        return DTYPES[name]
    if device.type == "cpu":  # without these instructions, bfloat16 is several times slower
        return torch.bfloat16 if re.search(r"\b(avx512_|amx_)?bf16\b", _cpu()) else torch.float32
    native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native else torch.float16


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type != "cpu":
        return str(device)
    name = re.search(r"model name\s*: (.*)", _cpu())
    vectors = torch.backends.cpu.get_cpu_capability()
    return (
        f"{name[1] if name else platform.machine()}, {vectors}, {torch.get_num_threads()} threads"
    )


def _cpu() -> str:
    with suppress(OSError):
        return Path("/proc/cpuinfo").read_text()
    return ""
