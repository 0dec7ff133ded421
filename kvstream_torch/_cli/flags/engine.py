"""The flags of `serve` that choose vLLM, or that only it takes."""

import argparse
from typing import Any


def add_engine(parser: Any) -> None:
    group = parser.add_argument_group("serving with vLLM")
    group.add_argument(
        "--engine",
        type=str.lower,
        choices=("transformers", "vllm"),
        default="transformers",
        help="what schedules requests and runs the model (default %(default)s)",
    )
    group.add_argument("--dump-kv-select", metavar="PATH", help="write a trace for replay")
    group.add_argument(
        "vllm_flags", nargs="*", default=[], metavar="-- FLAG", help="any flags of vllm serve"
    )


def uses_vllm(args: argparse.Namespace) -> bool:
    if args.vllm_flags and not (first := args.vllm_flags[0]).startswith("-"):
        raise ValueError(f"unrecognized argument {first}; name the model with --model")
    if args.engine == "vllm":
        return True
    if args.vllm_flags:
        raise ValueError("flags after -- are vLLM's, and are taken only with --engine vllm")
    if args.dump_kv_select:
        raise ValueError("--dump-kv-select needs --engine vllm")
    return False
