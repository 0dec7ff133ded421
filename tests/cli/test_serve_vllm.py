"""How `serve --engine vllm` words our flags for vLLM. tests/vllm runs the server itself."""

import json
from importlib.util import find_spec
from itertools import pairwise

import pytest

from kvstream_torch import vllm_args
from kvstream_torch._cli.arguments import make_parser
from kvstream_torch._cli.serve_vllm import vllm_flags
from tests.cli.running import error_of


def test_our_flags_become_vllms_and_the_users_own_come_last():
    ours = "serve --engine vllm --model m --context 8k --ram 1g --kv q4 --kv-budget all --"
    theirs = ["-tp", "2", "--additional_config", '{"other": 1}', "--port=9"]
    flags = vllm_flags(make_parser().parse_args([*ours.split(), *theirs]))
    assert flags[0] == "m" and flags[-5:-2] == ["-tp", "2", "--port=9"]
    value = dict(pairwise(flags))
    assert (value["--host"], value["--allowed-origins"]) == ("127.0.0.1", "[]")
    assert value["--max-model-len"] == "8192"
    settings = {"ram": 2**30, "format": "q4", "budget": None}
    assert json.loads(value["--additional-config"]) == {"other": 1, "kvstream": settings}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-- -tp 2", "only with --engine vllm"),
        ("--engine vllm gpt2", "name the model with --model"),
        ("--engine vllm --reuse-dir kept", "--reuse-dir is for --engine transformers"),
        ("--engine vllm --ram lots", "--ram: it must be"),
        ("--engine vllm --kv-select none", "indexer"),
        ("--engine vllm -- --worker-cls x", "would replace kvstream's worker"),
        ("--engine vllm -- --grpc", "neither check keys"),
        ("--engine vllm -- --additional-config.a=1", "one JSON object"),
    ],
)
def test_flags_that_would_be_ignored_are_refused(flags, message):
    assert message in error_of("serve", *flags.split())


@pytest.mark.skipif(bool(find_spec("vllm")), reason="vLLM is installed")
def test_without_vllm_the_error_says_how_to_get_it():
    assert "kvstream-torch[vllm]" in error_of("serve", "--engine", "vllm")


def test_vllm_args_sets_two_arguments_and_checks_the_options():
    assert vllm_args(ram="64 GB", resident="8k") == {
        "worker_cls": "kvstream_torch.VllmWorker",
        "additional_config": {"kvstream": {"ram": 2**36, "resident": 8192}},
    }
    with pytest.raises(ValueError, match="evict must be one of"):
        vllm_args(evict="fifo")
