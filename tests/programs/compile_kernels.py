"""Compiles the Triton kernels for one GPU, with the launchers' own arguments; prints JSON.

Usage: python -m tests.programs.compile_kernels TARGET CASE...

A case with "+" after its name includes prefill. "every-FORMAT" is every combination of the other
options with that format. A later case lists only kernels that are new.
"""

import json
import sys
import warnings
from collections import defaultdict
from itertools import product

import torch

from kvstream_torch._base.options import PAGES, PREFILLS
from kvstream_torch.kernels.policy import POLICIES
from tests.gpu.histories import Case, play
from tests.simulated_gpu import card, install

DTYPES = BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
CASES = {
    "default": Case(),
    "indices": Case(options={"selector": None}),
    "q4": Case(FP16, 80, 3, {"format": "q4", "evict": "lrfu", "page": 4}, extras=True),
    "fp8": Case(FP32, 64, 1, {"format": "fp8", "evict": "forecast"}),
    "wide-indices": Case(BF16, 256, 8, {"format": "k8v4", "selector": None}),
    "many-heads": Case(BF16, 128, 16),
    "latent": Case(BF16, 576, 128, latent=512),
    "latent-indices": Case(BF16, 576, 64, {"format": "fp8", "selector": None}, latent=512),
}
SELECTIONS = {}, {"budget": None}, {"selector": None}


def compile_case(case, prefills):
    """Calls of several lengths, strides and alignments, at several sizes of context."""
    play(case, "cuda", (8400, 1025), (*prefills, 1, 3, 16), budget=2048)


def compile_every_combination(format):
    """The dtype is the model's choice. Each format meets all three, at different sizes of page."""
    for page, selection, evict, prefill in product(PAGES, SELECTIONS, POLICIES, PREFILLS):
        options = {"format": format, "page": page, "evict": evict, "prefill": prefill} | selection
        case = Case(DTYPES[(PAGES.index(page) + 1) % 3], 64, 2, options)
        play(case, "cuda", [1100], (48, 1), budget=256)


def main(target, *names):
    card.target, card.runs_kernels = target, False
    install()
    from tests.simulated_gpu.binaries import facts_of
    from tests.simulated_gpu.launches import loaded

    warnings.simplefilter("ignore")
    report = {}
    for name in names:
        loaded.clear()
        if name.startswith("every-"):
            compile_every_combination(name.removeprefix("every-"))
        else:
            compile_case(CASES[name.rstrip("+")], (48, 129) if name.endswith("+") else ())
        binaries = defaultdict(dict)
        for kernel in loaded:
            binaries[kernel.name.lstrip("_")][kernel.hash] = kernel
        report[name] = {
            kernel: facts_of([*own.values()][-1]) | {"binaries": len(own)}
            for kernel, own in binaries.items()
        }
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
