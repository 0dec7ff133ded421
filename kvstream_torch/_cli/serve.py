"""kvstream serve"""

import argparse
import math
import os
import socket
from dataclasses import asdict
from importlib.metadata import version
from importlib.util import find_spec
from ipaddress import ip_address
from typing import TYPE_CHECKING, Any

from packaging.version import Version

from .._base.options import Options
from . import serve_vllm
from .flags.common import cache_options
from .flags.engine import uses_vllm
from .flags.running import api_keys, reuse_options
from .output import gib, note, print_json

if TYPE_CHECKING:
    from .models import Checkpoint

_SHORTEST_CONTEXT = 1024  # a machine that cannot hold this much is refused
_ROWS = 8
_MODULES = ("fastapi", "llguidance", "prometheus_client", "uvicorn")
_TRANSFORMERS = "5.27"  # for its response parser


def run(args: argparse.Namespace) -> None:
    if uses_vllm(args):
        serve_vllm.run(args)
    _check_installed()
    options, reuse = Options.parse(**cache_options(args)), reuse_options(args)
    keys = api_keys(args)
    with _bind(args.host, args.port) as listener:  # first, since the port may be taken
        from .._run.linears import speed_up_linears
        from .._run.runner import Runner
        from .._server.app import Server
        from .._server.guard import Access
        from .._server.orders import Orders
        from .._server.worker import Worker
        from .models import Checkpoint
        from .resuming import check_reuse_dir

        checkpoint = Checkpoint(args.model, args.device, args.dtype)
        tokenizer, context = checkpoint.tokenizer(), _context(checkpoint, options, args)
        rows = _rows(checkpoint, options, context, args)
        host, port = listener.getsockname()[:2]
        access = Access(keys, args.allow_origin, loopback=ip_address(host).is_loopback)
        if not access.loopback and not keys:
            note("note: whoever can reach this port can use the model; set --api-key")
        check_reuse_dir(args.reuse_dir)
        spare_ram = _spare_ram(checkpoint, options, context, rows, args)
        model = checkpoint.load()
        checkpoint.warm_up(options, context)
        speed_up_linears(model, spare_ram)
        sizes = {"rows": rows, "context": context, "chunk": args.prefill_chunk}
        runner = Runner.open(model, **sizes, **reuse, **asdict(options))
        runner.warm_up()
        if runner.why_turns and rows > 1:
            note(f"note: requests take turns, and share no pass: {runner.why_turns}")
        worker = Worker(runner, tokenizer, rows, args.max_queue, note)
        names = list(dict.fromkeys([*args.alias, args.model]))
        server = Server(worker, Orders(model, tokenizer, args.model, context), names, access)
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
        listener.listen(server.config.backlog)
        note(f"serving {args.model} at {url}, with a context of {context:,} tokens")
        if args.json:
            print_json({"url": url, "model": args.model, "context": context, "parallel": rows})
        server.run([listener])


def _check_installed() -> None:
    missing = [name for name in _MODULES if not find_spec(name)]
    if Version(version("transformers")).release < Version(_TRANSFORMERS).release:
        missing.append(f"transformers {_TRANSFORMERS} or newer")
    if missing:
        raise ValueError(
            f"serve needs {', '.join(missing)}; run: pip install 'kvstream-torch[serve]', or "
            "from a checkout pip install '.[serve]'"
        )


def _bind(host: str, port: int) -> socket.socket:
    """It does not listen yet, so that no client is left waiting while the model loads."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        with socket.socket(family) as bound:
            if os.name == "posix":  # a restart need not wait for the last connections to expire
                bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            if family == socket.AF_INET6:
                bound.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
            bound.bind(address)
            return bound.dup()
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).split(" (while")[0]
        raise ValueError(
            f"cannot listen on {host} port {port}: {cause}; choose another --host or --port"
        ) from None


def _context(checkpoint: "Checkpoint", options: Options, args: argparse.Namespace) -> int:
    """The most tokens that a request may come to, which is known to fit in memory."""
    if args.context:
        checkpoint.allow(args.context)
    least = args.context or min(_SHORTEST_CONTEXT, checkpoint.context)
    job: dict[str, Any] = {"chunk": args.prefill_chunk, "reuse": reuse_options(args)}
    longest = checkpoint.check_fits(options, least, rows=args.parallel or 1, **job).longest_context
    context: int = args.context or min(longest, checkpoint.context)
    if not args.context and longest < checkpoint.context:
        note(f"note: memory limits the context to {longest:,} tokens; see kvstream plan")
    return context


def _rows(
    checkpoint: "Checkpoint", options: Options, context: int, args: argparse.Namespace
) -> int:
    """How many answers run at once. The context has been chosen to leave room for --parallel."""
    if args.parallel:
        return int(args.parallel)
    needs = checkpoint.plan(options, context, args.prefill_chunk, _ROWS, reuse_options(args))
    if (rows := max(needs.most_parallel, 1)) < _ROWS:
        note(
            f"note: memory limits --parallel to {rows}; for more, lower --kv-resident or --context"
        )
    return rows


def _spare_ram(
    checkpoint: "Checkpoint", options: Options, context: int, rows: int, args: argparse.Namespace
) -> float:
    """The bytes that are left beside the model, a full context and the kept prompts."""
    needs = checkpoint.plan(options, context, args.prefill_chunk, rows)
    if not needs.ram_limit:
        return math.inf
    if (spare := needs.ram_limit - needs.ram_bytes) < args.reuse_ram:
        note(f"note: a full context leaves {gib(spare)} GiB of RAM; lower --reuse-ram or --context")
    return float(spare - args.reuse_ram)
