"""Commands that tell eviction policies apart, to print after a run or a replay that could not."""

import argparse
import shlex
import shutil
import sys
from collections.abc import Collection
from typing import NamedTuple

from .._base.options import MIN_BUDGET, Options
from .arguments import make_parser

_TRACE = "study.bin"
_EXAMPLE_BUDGET = 512  # for the built-in text of about 5,000 tokens
_CONTEXT_BUDGETS = 4  # in a context of so many budgets, a pool of one budget must keep evicting
_LEAST_ANSWER = 16  # tokens. In fewer calls, hardly a page is asked for again
_MODEL_FLAGS = ("model", "device", "dtype", "context")
_TEXT_FLAGS = ("prompt_file", "encoding", "prompt", "raw", "max_new_tokens", "kv_page")


class PoolUse(NamedTuple):
    """In a run of `generate`."""

    options: Options
    length: int  # tokens, with the answer
    new_tokens: int
    evicted: bool
    overflowed: bool  # most misses found no slot


def run_advice(args: argparse.Namespace, use: PoolUse) -> str | None:
    """Why the run's policy made no difference, if it made none, and a command in which it does."""
    if use.evicted and not use.overflowed:
        return None
    resident, budget = use.options.resident, use.options.limit or use.length
    if use.overflowed:
        cause = f"each token asked for more than the pool's {resident:,} cells"
    elif use.length <= budget:
        cause = "everything fitted in the pool, as each token attends to all of a short context"
    else:
        cause = f"everything fitted in the pool of {resident:,} cells"
    return f"{cause}, so no eviction policy had a choice; to compare them: {_rerun(args, use)}"


def example_study(args: argparse.Namespace | None = None) -> str:
    """On the built-in text, and with the model of `args`."""
    return _study(_given(args, _MODEL_FLAGS) if args else [], _EXAMPLE_BUDGET)


def replay_again(args: argparse.Namespace, resident: int) -> str:
    """The same replay, with another size of pool."""
    others = {"command", "trace", "kv_resident", "slots", "sweep", "plot", "target_hit"}
    flags = _given(args, [name for name in vars(args) if name not in others])
    trace = (
        [] if args.trace is None else ["--", args.trace] if args.trace[0] == "-" else [args.trace]
    )
    return _command("replay", *flags, "--kv-resident", resident, *trace)


def _rerun(args: argparse.Namespace, use: PoolUse) -> str:
    """With the user's own text, if it and its answer are long enough."""
    most = min(use.length // _CONTEXT_BUDGETS, use.options.limit or use.length)
    if not use.overflowed:  # a pool as small as the run's would again evict nothing
        most = min(most, use.options.resident // 2)
    repeatable = args.prompt_file not in (None, "-") and not args.chat
    if not repeatable or most < MIN_BUDGET or use.new_tokens < _LEAST_ANSWER:
        return example_study(args)
    return _study(_given(args, _MODEL_FLAGS + _TEXT_FLAGS), 1 << most.bit_length() - 1)


def _study(flags: list[str], budget: int) -> str:
    pool = "--kv-budget", budget, "--kv-resident", budget, "--dump-kv-select", _TRACE
    return f"{_command('generate', *flags, *pool)} && {_command('replay', _TRACE)}"


def _given(args: argparse.Namespace, names: Collection[str]) -> list[str]:
    """Those flags that the user gave, as words of a command."""
    bare = [args.command, _TRACE] if args.command == "replay" else [args.command]
    defaults, words = make_parser().parse_args(bare), []
    for name in names:
        flag = "--lambda" if name == "decay" else f"--{name.replace('_', '-')}"
        if (value := getattr(args, name)) == getattr(defaults, name):
            continue
        for each in value if isinstance(value, list) else [value]:
            if each is True:
                words.append(flag)
            else:
                words += [f"{flag}={each}"] if str(each).startswith("-") else [flag, str(each)]
    return words


def _command(*words: object) -> str:
    """In a checkout, or an environment that is not activated, there is no `kvstream`."""
    program = ["kvstream"] if shutil.which("kvstream") else [sys.executable, "-m", "kvstream_torch"]
    return shlex.join([*program, *map(str, words)])
