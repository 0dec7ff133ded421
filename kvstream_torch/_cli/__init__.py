"""The `kvstream` command. Each subcommand is the `run` function of the module of its name."""

import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

from .._base.advice import naming_flags
from .._base.ram import is_out_of_memory
from .arguments import make_parser
from .output import note, one_line

_INTERRUPTED, _PIPE_CLOSED = 130, 141  # what a shell reports for SIGINT and SIGPIPE


def main(argv: Sequence[str] | None = None) -> int:
    try:
        try:
            return _run(argv)
        finally:
            sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes at exit
        return _PIPE_CLOSED
    except KeyboardInterrupt:
        note("interrupted")
        return _INTERRUPTED
    except OSError as error:
        place = f" ({error.filename})" if error.filename else ""
        note(f"error: {one_line(error.strerror or error)}{place}")
    except MemoryError as error:
        note(f"error: {one_line(error) or 'out of RAM; use a smaller input'}")
    except ValueError as error:
        note(f"error: {one_line(error)}")
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        note("error: out of memory; lower --kv-resident or --prefill-chunk, or see kvstream plan")
    return 1


def _run(argv: Sequence[str] | None) -> int:
    args = make_parser().parse_args(argv)
    with warnings.catch_warnings(), naming_flags():
        warnings.showwarning = lambda message, *where: note(f"note: {one_line(message)}")
        status: int | None = import_module(f".{args.command}", __name__).run(args)
    return status or 0
