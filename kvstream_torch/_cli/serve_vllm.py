"""kvstream serve --engine vllm: our flags as vLLM's, whose server then replaces this process."""

import argparse
import json
import os
import sys
from importlib.util import find_spec
from typing import Any, NoReturn

from .._vllm.arguments import vllm_args
from .._vllm.plugin import RELEASE
from .arguments import make_parser
from .flags.common import cache_options
from .flags.running import api_keys

_RENAMED = {
    "host": "--host",
    "port": "--port",
    "dtype": "--dtype",
    "parallel": "--max-num-seqs",
    "prefill_chunk": "--max-num-batched-tokens",
}
_CONVERTED = ("model", "alias", "context", "allow_origin", "api_key")
_OURS = ("engine", "ram", "dump_kv_select", "vllm_flags")


def run(args: argparse.Namespace) -> NoReturn:
    flags = vllm_flags(args)
    if not find_spec("vllm"):
        raise ValueError(
            f"--engine vllm needs vLLM {RELEASE}, best in an environment of its own; run: "
            "pip install 'kvstream-torch[vllm]', or from a checkout pip install '.[vllm]'"
        )
    if keys := api_keys(args):  # for VllmGuard. vLLM's own check would know only one
        os.environ["KVSTREAM_API_KEY"] = "\n".join(keys)
        os.environ.pop("VLLM_API_KEY", None)
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", *flags]
    os.execv(sys.executable, command)


def vllm_flags(args: argparse.Namespace) -> list[str]:
    """The user's own follow ours, so that they win. The last middleware runs first."""
    _refuse_unused(args)
    _refuse_unguarded(args.vllm_flags)
    ours = vllm_args(ram=args.ram, dump_kv_select=args.dump_kv_select, **cache_options(args))
    config, theirs = _additional_config(args.vllm_flags)
    given = {flag: getattr(args, name) for name, flag in _RENAMED.items()}
    given |= {
        "--max-model-len": args.context or "auto",
        "--allowed-origins": json.dumps(args.allow_origin),  # vLLM's default is any
        "--worker-cls": ours["worker_cls"],
        "--additional-config": json.dumps(config | ours["additional_config"]),
    }
    flags = [str(word) for pair in given.items() if pair[1] is not None for word in pair]
    if args.alias:
        flags += ["--served-model-name", *dict.fromkeys([*args.alias, args.model])]
    flags += ["--enable-prompt-tokens-details", "--middleware", "kvstream_torch.VllmMetrics"]
    return [args.model, *flags, *theirs, "--middleware", "kvstream_torch.VllmGuard"]


def _refuse_unused(args: argparse.Namespace) -> None:
    for name, default in vars(make_parser().parse_args(["serve"])).items():
        used = name in (*_RENAMED, *_CONVERTED, *_OURS) or name.startswith("kv_")
        if not used and getattr(args, name) != default:
            raise ValueError(
                f"--{name.replace('_', '-')} is for --engine transformers; leave it out, or pass "
                "vLLM's own flags after --"
            )


def _refuse_unguarded(flags: list[str]) -> None:
    rust = "VLLM_USE_RUST_FRONTEND"
    if "--grpc" in flags or os.environ.get(rust, "0") != "0":
        raise ValueError(
            f"with --grpc or {rust}, vLLM would neither check keys nor keep tenants apart for us; "
            "leave it out"
        )


def _additional_config(flags: list[str]) -> tuple[dict[str, Any], list[str]]:
    """Takes that flag out, since our settings travel in it too."""
    config: Any = {}
    rest, words = [], iter(flags)
    for word in words:
        flag, equals, value = word.partition("=")
        flag = flag.replace("_", "-")
        if flag == "--worker-cls":
            raise ValueError("--worker-cls would replace kvstream's worker; leave it out")
        if not flag.startswith("--additional-config"):
            rest.append(word)
            continue
        try:
            config = json.loads(value if equals else next(words, ""))
        except ValueError:
            config = None
        if flag != "--additional-config" or not isinstance(config, dict) or "kvstream" in config:
            raise ValueError(
                "--additional-config must be one JSON object, without kvstream's settings; give "
                "those as our flags, before --"
            )
    return config, rest
