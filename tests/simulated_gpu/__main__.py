"""Runs a script or a module as `python` would, with CUDA available on simulated GPUs.

The exit status is the program's own, or 1 after a breach of CUDA's rules that it survived.
"""

import argparse
import runpy
import sys
from pathlib import Path

from . import card, install
from .state import SHARED_BYTES


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.simulated_gpu", description=__doc__)
    parser.add_argument("--target", choices=SHARED_BYTES, default=card.target)
    parser.add_argument("--size", type=int, default=card.size, help="each GPU's memory in bytes")
    parser.add_argument("--pinning-limit", type=int, help="the most bytes of pinned RAM")
    parser.add_argument("-m", dest="is_module", action="store_true", help="PROGRAM is a module")
    parser.add_argument("program", metavar="PROGRAM")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    return parser.parse_args()


def main():
    args = parse_arguments()
    card.target, card.size, card.pinning_limit = args.target, args.size, args.pinning_limit
    install()
    sys.argv, status = [args.program, *args.arguments], 0
    try:
        if args.is_module:
            runpy.run_module(args.program, run_name="__main__", alter_sys=True)
        else:
            sys.path.insert(0, str(Path(args.program).resolve().parent))
            runpy.run_path(args.program, run_name="__main__")
    except SystemExit as stop:
        status = stop.code
    finally:
        breaches = (f"breach: {text}" for text in dict.fromkeys(card.breaches))
        print(f"simulated {card.target}: {card.total}", *breaches, sep="\n  ", file=sys.stderr)
    return status or int(bool(card.breaches))


if __name__ == "__main__":
    sys.exit(main())
