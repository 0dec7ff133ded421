"""The commands, and the parser that joins their flags."""

import argparse
from typing import Any, NoReturn

from .flags import measuring, replay, running
from .output import note, one_line


class _Parser(argparse.ArgumentParser):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs, allow_abbrev=False)  # a new flag would break an abbreviation

    def error(self, message: str) -> NoReturn:
        note(f"error: {one_line(message)}; see '{self.prog} --help'")
        self.exit(2)


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="kvstream", description="A KV cache that streams from RAM.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, add_flags, summary in (
        ("generate", running.generate, "answer a prompt through the streaming cache"),
        ("serve", running.serve, "answer OpenAI-style requests over HTTP"),
        ("plan", running.plan, "say whether a job fits in memory, from the model's config"),
        ("replay", replay.replay, "compare eviction policies and pool sizes on a trace"),
        ("parity", measuring.parity, "check that streaming changes no bit on this machine"),
        ("bench", measuring.bench, "time the cache beside transformers' own"),
        ("eval", measuring.evaluate, "measure what settings lose against dense attention"),
    ):
        command = commands.add_parser(name, help=summary, description=summary)
        add_flags(command)
        command.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser
