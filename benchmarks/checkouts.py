"""One layer's decode step in several checkouts of this project, taking turns in one run.

Usage: python -m benchmarks.checkouts FOLDER[:NAME=VALUE...]... [--context 1m] [--attention 8x4x128]

Each folder gets a process of its own, which uses only the public interface. Keys are random, so
each time comes with the mean cells that a query attended to in pages.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import torch

import kvstream_torch

FILL = 8192  # tokens appended at a time
SETTLE = 0.02  # seconds for the last process's threads to stop spinning


@torch.inference_mode()
def serve(shape: list[int], context: int, dtype_name: str, options: dict[str, str]) -> None:
    """Answers each line of input with one step's seconds, and the pages looked up so far."""
    heads, members, head_dim = shape
    like = {
        "dtype": getattr(torch, dtype_name),
        "device": "cuda" * torch.cuda.is_available() or "cpu",
    }
    torch.manual_seed(0)
    stream = kvstream_torch.KVStream(heads, head_dim, **options)
    kv = torch.randn(2, 1, heads, FILL, head_dim, **like)
    for start in range(0, context, FILL):
        signs = torch.randn(head_dim, **like).sign()  # other keys, sooner than drawing them
        stream.append(*(kv * signs)[..., : context - start, :])
    print(json.dumps([kvstream_torch.__file__, repr(stream)]), flush=True)
    for _ in sys.stdin:
        inputs = [torch.randn(1, n, 1, head_dim, **like) for n in (heads * members, heads, heads)]
        start = time.perf_counter()
        stream(*inputs).cpu()
        print(json.dumps([time.perf_counter() - start, stream.stats().lookups]), flush=True)


def main(argv: list[str] | None = None) -> None:
    # Imported here, because `serve` runs on checkouts that lack them.
    from kvstream_torch._base.options import Options, parse_size
    from kvstream_torch._measure.bench.attention import RandomLayer
    from kvstream_torch._measure.bench.timing import WARM_UP
    from kvstream_torch._measure.hardware import choose_device, choose_dtype, describe

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkouts", nargs="+", help="the first is what the others are set against")
    parser.add_argument("--attention", default="8x4x128")
    parser.add_argument("--context", default="1m")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--tokens", type=int, default=40)
    args = parser.parse_args(argv)
    device, context = choose_device("auto"), parse_size("--context", args.context)
    layer = RandomLayer.parse(args.attention, choose_dtype(args.dtype, device), device)
    dtype = str(layer.dtype).removeprefix("torch.")
    print(f"{layer} at {context:,} random keys, in {dtype}, on {describe(device)}")
    with ExitStack() as stack:
        workers, pages = {}, {}
        for name in dict.fromkeys(args.checkouts):
            folder, *changes = name.split(":")
            options = dict(change.split("=", 1) for change in changes)
            job = [[layer.heads, layer.members, layer.head_dim], context, dtype, options]
            workers[name] = stack.enter_context(start(Path(folder).expanduser().resolve(), job))
            pages[name] = Options.parse(**options).page
            print(f"  {name} runs {' as '.join(reply(workers[name]))}", flush=True)
        turns = [[step(w) for w in workers.values()] for _ in range(WARM_UP + args.tokens)]
    first = None
    for name, own in zip(workers, zip(*turns, strict=True), strict=True):
        ms = 1000 * median(seconds for seconds, _ in own[WARM_UP:])
        cells, first = own[-1][1] * pages[name] / layer.heads / len(own), first or ms
        print(f"{name}: {ms:.2f} ms, {ms / first:.2f} of the first's; {cells:,.0f} cells in pages")


def start(folder: Path, job: list[object]) -> subprocess.Popen[str]:
    if not (folder / "kvstream_torch").is_dir():
        sys.exit(f"{folder} is no checkout of kvstream-torch")
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    program = f"import runpy; runpy.run_path({__file__!r})['serve'](*{job!r})"
    return subprocess.Popen(
        [sys.executable, "-c", program],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": path},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def step(worker: subprocess.Popen[str]) -> list:
    time.sleep(SETTLE)
    print(file=worker.stdin, flush=True)
    return reply(worker)


def reply(worker: subprocess.Popen[str]) -> list:
    assert worker.stdout
    return json.loads(worker.stdout.readline() or sys.exit("a checkout failed; its error is above"))


if __name__ == "__main__":
    main()
