"""Everything that needs a GPU, in parts that each end within eight minutes.

Usage: python -m benchmarks.gpu_check [PART...] [--out FOLDER]

It installs and downloads nothing. Each part writes FOLDER/PART.log as it goes. A part that fails or
runs out of time does not stop the next, unless it is parity: wrong kernels are not worth timing.
"""

import argparse
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TextIO

ROOT = Path(__file__).resolve().parents[1]
SECONDS = 470  # for a part, compilation included, and a little to spare

_BENCH = "kvstream_torch bench --device cuda"
_JOB = f"{_BENCH} --job --shape llama-3.2-1b --tokens 64"
_TESTS = "pytest -m gpu -v --tb=short -p no:cacheprovider"
# Arguments of `python -m`. On random keys a threshold says little, so 0 gives the slowest case.
PARTS = {
    "parity": ["kvstream_torch parity --device cuda"],
    "answers": ["benchmarks.answers --device cuda --shape llama-3.2-1b --context 32k"],
    "job": [
        f"{_JOB} --contexts 32k,128k --caches kvstream,kvstream:threshold=0,dynamic,offloaded",
    ],
    "compiled": [f"{_JOB} --contexts 128k --caches static+compiled"],
    "layer": [
        f"{_BENCH} --attention 8x4x128 --contexts 32k,128k,1m --tokens 100"
        " --caches kvstream,kvstream:threshold=0,dense",
        "benchmarks.prefill --device cuda --attention 8x4x128",
    ],
    "test-kernels": [f"{_TESTS} tests/kernels tests/gpu/test_launches.py"],
    "test-stream": [f"{_TESTS} tests/stream"],
    "test-models": [f"{_TESTS} tests/hf tests/run"],
    "vllm": [f"{_TESTS} -rs tests/vllm"],  # beside stock vLLM; it skips where that is not installed
}


def run_part(commands: Sequence[str], log: TextIO, seconds: float) -> str:
    """Returns "passed", "failed" or "out of time"."""
    deadline, verdict = time.monotonic() + seconds, "passed"
    for command in commands:
        tee(f"$ python -m {command}\n", log)
        status = run_command(command, log, deadline - time.monotonic())
        if time.monotonic() >= deadline:
            return "out of time"
        verdict = "failed" if status else verdict
    return verdict


def run_command(command: str, log: TextIO, seconds: float) -> int:
    settings = {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    with subprocess.Popen(
        [sys.executable, "-m", *command.split()],
        cwd=ROOT,
        env={name: v for name, v in os.environ.items() if name != "TRITON_INTERPRET"} | settings,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        process_group=0,  # so that compilers which it has started end with it
    ) as process:

        def stop() -> None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

        timer = threading.Timer(seconds, stop)
        timer.start()
        try:
            for line in process.stdout or ():
                tee(line, log)
            return process.wait()
        finally:
            timer.cancel()
            stop()


def tee(text: str, log: TextIO) -> None:
    for file in (sys.stdout, log):
        print(text, end="", file=file, flush=True)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"from {', '.join(PARTS)} (default: all)")
    parser.add_argument("--out", type=Path, default=Path("gpu-results"), metavar="FOLDER")
    args = parser.parse_args(argv)
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}; choose from {', '.join(PARTS)}")
    if not has_gpu():  # or the tests would pass on Triton's interpreter
        parser.error("PyTorch finds no GPU; choose an interpreter that does, with PYTHON=")
    args.out.mkdir(parents=True, exist_ok=True)
    verdicts = {}
    for name in args.parts or PARTS:
        start = time.monotonic()
        with (args.out / f"{name}.log").open("w", encoding="utf-8") as log:
            verdicts[name] = run_part(PARTS[name], log, SECONDS)
            tee(f"\n{name}: {verdicts[name]} after {time.monotonic() - start:.0f} s\n\n", log)
        if name == "parity" and verdicts[name] == "failed":
            break
    print(", ".join(f"{name} {verdict}" for name, verdict in verdicts.items()))
    return 0 if set(verdicts.values()) == {"passed"} else 1


def has_gpu() -> bool:
    import torch

    return torch.cuda.is_available()


if __name__ == "__main__":
    sys.exit(main())
