"""kvstream generate"""

import argparse
from pathlib import Path

from .._base.files import check_writable
from .._base.options import Options
from .._traces.sidecar import sidecar_path
from .flags.common import cache_options
from .flags.running import reuse_options
from .prompts import given_texts
from .text import read_turns


def run(args: argparse.Namespace) -> None:
    options = Options.parse(**cache_options(args))
    _check_flags(args)
    document, question = given_texts(args)

    from .session import Session  # takes seconds, which a mistyped flag should not wait for

    Session(args, options).run(document, question, read_turns() if args.chat else iter(()))


def _check_flags(args: argparse.Namespace) -> None:
    reuse_options(args)
    if args.chat and args.raw:
        raise ValueError("--chat needs the chat template; leave out --raw")
    if args.chat and args.prompt_file == "-":
        raise ValueError("--chat reads its turns from standard input; name a --prompt-file")
    if args.load_cache is not None and not Path(args.load_cache).is_file():
        raise ValueError(f"there is no saved cache at {args.load_cache}; make it with --save-cache")
    trace = [] if args.dump_kv_select is None else [args.dump_kv_select]
    trace += map(sidecar_path, trace[:])
    saved = [] if args.save_cache is None else [args.save_cache]
    for paths, others in ((trace, [*saved, args.load_cache]), (saved, [])):
        taken = [Path(other).resolve() for other in (*others, args.prompt_file) if other]
        for path in paths:
            check_writable(path)
            if Path(path).resolve() in taken:
                raise ValueError(f"cannot write {path}: another flag names it; choose another path")
