"""kvstream serve"""

import argparse
import os
import socket
from contextlib import closing
from importlib.metadata import version
from importlib.util import find_spec
from ipaddress import ip_address
from typing import TYPE_CHECKING

from packaging.version import Version

from .._base.options import Options
from .._base.tenants import tenant_of
from . import serve_vllm
from .flags.common import cache_options
from .flags.engine import uses_vllm
from .flags.running import api_keys, given_sizes, reuse_options
from .output import note, print_json

if TYPE_CHECKING:
    from .._run.opening import Opened
    from .models import Checkpoint

_MODULES = ("fastapi", "llguidance", "prometheus_client", "uvicorn")
_TRANSFORMERS = "5.27"  # for its response parser


def run(args: argparse.Namespace) -> None:
    if uses_vllm(args):
        serve_vllm.run(args)
    _check_installed()
    options, keys = Options.parse(**cache_options(args)), api_keys(args)
    reuse_options(args)
    with _bind(args.host, args.port) as listener:  # first, since the port may be taken
        from .._server.app import Server
        from .._server.guard import Access
        from .._server.orders import Orders
        from .._server.worker import Worker
        from .models import Checkpoint

        checkpoint = Checkpoint(args.model, args.device, args.dtype)
        tokenizer = checkpoint.tokenizer()
        host, port = listener.getsockname()[:2]
        access = Access(keys, args.allow_origin, loopback=ip_address(host).is_loopback)
        if not access.loopback and not keys:
            note("note: whoever can reach this port can use the model; set --api-key")
        with closing(_open(checkpoint, options, args)) as opened:
            engine, context, rows = opened.engine, opened.job.sizes.context, opened.job.sizes.rows
            if len(keys) == 1:  # its clients are those who filled a folder that has no tenants
                engine.library.heir = tenant_of(keys[0])
            worker = Worker(engine, tokenizer, rows, args.max_queue, note)
            orders = Orders(engine.anatomy.model, tokenizer, args.model, context)
            server = Server(worker, orders, list(dict.fromkeys([*args.alias, args.model])), access)
            url = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
            listener.listen(server.config.backlog)
            note(f"serving {args.model} at {url}, with a context of {context:,} tokens")
            if args.json:
                print_json({"url": url, "model": args.model, "context": context, "parallel": rows})
            server.run([listener])


def _open(checkpoint: "Checkpoint", options: Options, args: argparse.Namespace) -> "Opened":
    """All that can be refused is refused before the weights load."""
    from .._run.linears import speed_up_linears
    from .._run.opening import open_engine
    from .resuming import check_reuse_dir

    if args.context:
        checkpoint.allow(args.context)
    job = checkpoint.choose(options, drafts=args.drafts, **given_sizes(args))
    check_reuse_dir(args.reuse_dir)
    model = checkpoint.load()
    checkpoint.warm_up(job.options, job.sizes.context)
    speed_up_linears(model, job.cost.weight_copy)
    folder = {"reuse_dir": args.reuse_dir, "reuse_disk": args.reuse_disk}
    opened = open_engine(model, job, **folder, warm_up=True, drafts=args.drafts)
    note(opened.job.summary)
    if (reason := opened.engine.why_turns) and opened.job.sizes.rows > 1:
        note(f"note: requests take turns, and share no pass: {reason}")
    if (reason := opened.engine.anatomy.why_no_drafts) and args.drafts:
        note(f"note: no tokens are drafted: {reason}")
    return opened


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
