"""Runs each command of `make gpu-check` on the CPU at a small size, and collects its tests.

It is a program so that the packages which a borrowed machine lacks can be hidden from the start.
"""

import runpy
import sys

ABSENT = "accelerate charset_normalizer fastapi matplotlib openai peft torchao uvicorn xdist"
SMALLER = {  # a later flag takes the place of an earlier one
    "parity": "--device cpu --context 512 --calls 2 --kv int8 --kv-evict clock",
    "benchmarks.answers": "--device cpu --context 300 --tokens 3 --rows 2",
    "--job": "--device cpu --contexts 600 --tokens 2 --kv-budget 256",
    "--contexts": "--device cpu --contexts 600 --tokens 2 --kv-budget 256 --attention 1x2x32",
    "benchmarks.prefill": "--device cpu --past 600 --attention 1x2x32 --options budget=256",
    "pytest": "--collect-only",
}


def main():
    sys.modules.update(dict.fromkeys(ABSENT.split()))
    import torch

    from benchmarks.gpu_check import PARTS
    from kvstream_torch._measure.shapes import SHAPES, ModelShape

    SHAPES.update(dict.fromkeys(SHAPES, ModelShape(2, 64, 64, 4, 2, 32, 96, True)))
    compile = torch.compile  # tracing can fail here as on a GPU; generating C++ only takes time
    torch.compile = lambda step, **how: compile(step, **how | {"backend": "eager", "mode": None})
    for command in (command.split() for part in PARTS.values() for command in part):
        sys.argv = command + next(SMALLER[word] for word in SMALLER if word in command).split()
        try:
            runpy.run_module(command[0], run_name="__main__")
        except SystemExit as stop:
            if stop.code:
                raise


if __name__ == "__main__":
    main()
