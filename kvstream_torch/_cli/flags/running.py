"""Flags of the commands that run or plan a job."""

import argparse
import os
from collections.abc import Callable
from os.path import expanduser
from typing import Any

from ..._base.options import SEEDS, parse_bytes, parse_size
from ..output import note
from .common import add_cache, add_encoding, add_model, add_number, add_size
from .engine import add_engine

_PARALLEL = "answers that run at once (default 8, or as many as fit)"


def generate(parser: Any) -> None:
    add_model(parser)
    parser.add_argument("--prompt", help="the prompt; with --prompt-file, a question to follow it")
    _add_path(parser, "--prompt-file", "a text file, or - for stdin")
    add_encoding(parser)
    parser.add_argument("--raw", action="store_true", help="do not apply the chat template")
    parser.add_argument("--chat", action="store_true", help="go on, with a turn for each line")
    add_size(parser, "--max-new-tokens", 128, "the longest answer")
    add_size(parser, "--context", None, "the most tokens, with the answer (default: the model's)")
    add_number(parser, "--temperature", 0, (0, 100), "0 is greedy")
    parser.add_argument("--seed", type=seed, default=0, help="for sampling (default 0)")
    _add_chunk(parser)
    _add_drafts(parser)
    _add_path(parser, "--dump-kv-select", "write a trace for replay")
    _add_path(parser, "--save-cache", "save the prefilled document")
    _add_path(parser, "--load-cache", "resume from a saved document")
    add_cache(parser)
    _add_reuse(parser)


def serve(parser: Any) -> None:
    add_model(parser)
    parser.add_argument("--host", default="127.0.0.1", help="(default %(default)s)")
    add_size(parser, "--port", 8000, "0 takes any free one", least=0, most=65535)
    parser.add_argument(
        "--api-key",
        action="append",
        metavar="KEY",
        help="require it; may be repeated (default: each line of $KVSTREAM_API_KEY)",
    )
    parser.add_argument(
        "--allow-origin",
        action="append",
        default=[],
        type=lambda origin: origin.rstrip("/"),
        metavar="URL",
        help="let pages from this origin call; may be repeated",
    )
    parser.add_argument(
        "--alias",
        action="append",
        default=[],
        metavar="NAME",
        help="another name for the model, listed before its own; may be repeated",
    )
    add_size(parser, "--parallel", None, _PARALLEL)
    add_size(parser, "--max-queue", 64, "requests that may wait behind the running ones", least=0)
    add_size(parser, "--context", None, "the most tokens in a request (default: as many as fit)")
    _add_chunk(parser)
    _add_drafts(parser)
    add_cache(parser)
    _add_reuse(parser)
    add_engine(parser)


def plan(parser: Any) -> None:
    add_model(parser)
    add_size(parser, "--context", None, "tokens of prompt and answer (default: as many as fit)")
    add_size(parser, "--batch", 1, "sequences of that length at once")
    add_size(parser, "--parallel", None, _PARALLEL)
    add_size(parser, "--bits", None, "plan for a checkpoint with so many bits to a weight", most=8)
    _add_bytes(parser, "--device-memory", "plan for a GPU of this size (default: this machine's)")
    _add_bytes(parser, "--ram", "plan for this much free RAM (default: this machine's)")
    _add_kept(parser)
    _add_chunk(parser)
    add_cache(parser)


def seed(value: str) -> int:
    try:
        number = int(value)
    except ValueError:
        number = parse_size("seed", value, least=0, most=SEEDS[-1])  # such as 1k
    if number not in SEEDS:
        raise argparse.ArgumentTypeError(f"it must be from -2^63 to 2^64 - 1, not {value}")
    return number


def api_keys(args: argparse.Namespace) -> list[str]:
    keys: list[str] = args.api_key or []
    if not keys and (lines := os.environ.get("KVSTREAM_API_KEY")) is not None:
        keys = lines.splitlines() or [""]
    if not all(key.isascii() and key.isprintable() and key.strip() == key != "" for key in keys):
        raise ValueError("an API key must be printable ASCII, not empty and with no outer spaces")
    return keys


def reuse_options(args: argparse.Namespace) -> dict[str, Any]:
    """The --reuse flags that were given. Empty if they name no place to keep prompts in."""
    names = "reuse_ram", "reuse_device", "reuse_dir", "reuse_disk"
    given = {name: getattr(args, name) for name in names}
    if args.reuse_dir is None and args.reuse_disk is not None:
        raise ValueError("--reuse-disk is the size of --reuse-dir; name that folder too")
    if args.reuse_dir is None and args.reuse_ram is None:  # --reuse-device only limits those
        return {}
    return {name: value for name, value in given.items() if value is not None}


def given_sizes(args: argparse.Namespace) -> dict[str, Any]:
    """As `choose` takes them: None where the flag was not given."""
    sizes = {name: getattr(args, name) for name in ("context", "ram", "reuse_ram", "reuse_device")}
    rows = getattr(args, "parallel", 1)
    return sizes | {"rows": rows, "chunk": args.prefill_chunk, "resident": args.kv_resident}


def _add_reuse(parser: Any) -> None:
    group = parser.add_argument_group("keeping what has been read")
    _add_bytes(group, "--ram", "RAM for running and kept prompts together (default: what is free)")
    _add_kept(group)
    _add_path(group, "--reuse-dir", "a folder for them, which survives a restart")
    _add_bytes(group, "--reuse-disk", "that folder's size (default 32g)")


def _add_kept(parser: Any) -> None:
    _add_bytes(parser, "--reuse-ram", "RAM for finished prompts (default: from what is free)")
    _add_bytes(parser, "--reuse-device", "how much of that may be on a GPU (default: up to 512m)")


def _add_chunk(parser: Any) -> None:
    text = "tokens prefilled at once (default: up to 1024, and to 8192 on a GPU)"
    add_size(parser, "--prefill-chunk", None, text, least=32)


def _add_drafts(parser: Any) -> None:
    text = "write one token a pass, and guess none from the text so far"
    parser.add_argument("--no-drafts", dest="drafts", action="store_false", help=text)


def _add_bytes(parser: Any, flag: str, text: str) -> None:
    def convert(value: str) -> int:
        if 0 < (size := _parsed(parse_bytes)(value)) < 2**20 and value.strip().isdigit():
            note(f"note: {flag} {size} means {size} bytes; for GiB or MiB, add g or m")
        return size

    parser.add_argument(flag, type=convert, metavar="BYTES", help=text)


def _parsed(parse: Callable[[str, str], int]) -> Callable[[str], int]:
    def convert(value: str) -> int:
        try:
            return parse("it", value)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def _add_path(parser: Any, flag: str, text: str) -> None:
    """A shell leaves the ~ alone in quotes, and in --flag=~/path."""
    parser.add_argument(flag, type=expanduser, metavar="PATH", help=text)
