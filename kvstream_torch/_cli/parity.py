"""kvstream parity"""

import argparse
from dataclasses import asdict
from itertools import product
from typing import Any

from .._base.options import Options
from .._measure.hardware import choose_device, choose_dtype, describe
from .._measure.parity import POOL_SHARE, SHAPES, budget_for, check_parity
from .._stream.backends import choose_backend
from ..kernels.layout import FORMATS
from ..kernels.policy import POLICIES
from .compiling import compile_kernels
from .output import note, print_json, print_table, shown

_ERRORS = {"error": "indices", "selection_error": "selection", "prefill_error": "prefill"}


def run(args: argparse.Namespace) -> int:
    device = choose_device(args.device)
    dtype = choose_dtype(args.dtype, device)
    formats = [Options.parse(format=name).format for name in _listed(args.kv_format, FORMATS)]
    policies = [Options.parse(evict=name).evict for name in _listed(args.kv_evict, POLICIES)]
    backend = choose_backend(Options.parse(backend=args.kv_backend or "auto").backend, device)
    shared = {"backend": backend, "budget": budget_for(args.context)}
    settings = [Options.parse(format=f, evict=p, **shared) for f, p in product(formats, policies)]
    compile_kernels(settings, SHAPES, dtype, device, args.context)
    sizes, cases = (args.context, args.calls, args.seed), []
    for case in check_parity(formats, policies, backend, *sizes, dtype, device):
        cases.append(asdict(case))
        note(f"{case.format} with {case.evict} {'passes' if case.passed else 'fails'}")
    result = {
        "backend": backend,
        "hardware": describe(device),
        "context": args.context,
        "resident": args.context // POOL_SHARE,
        "cases": cases,
        "passed": all(case["passed"] for case in cases),
    }
    (print_json if args.json else _print)(result)
    return 0 if result["passed"] else 1


def _listed(flag: str | None, every: dict[str, Any]) -> list[str]:
    return list(every) if flag is None else flag.split(",")


def _print(result: dict[str, Any]) -> None:
    print("Backend {backend} on {hardware}".format(**result))
    print("A pool of {resident:,} cells against one that holds all {context:,}".format(**result))
    print(f"The columns {', '.join(_ERRORS.values())} are errors against exact attention\n")
    counts = ("lookups", "misses", "overflows")
    print_table(
        ("format", "policy", "bits", *counts, *_ERRORS.values(), "result"),
        (
            (
                row["format"],
                row["evict"],
                "same" if row["identical"] else "differ",
                *(f"{row[key]:,}" for key in counts),
                *(shown(row[key], ".2%") or "not finite" for key in _ERRORS),
                "PASS" if row["passed"] else "FAIL",
            )
            for row in result["cases"]
        ),
        labels=3,
    )
    print("\nPASS" if result["passed"] else "\nFAIL: use --kv-backend reference on this machine")
