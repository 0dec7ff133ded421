"""The manual's code runs, and its commands, flags and links exist."""

import argparse
import re
import shlex

import pytest
import torch

import kvstream_torch
from kvstream_torch._cli.arguments import make_parser
from tests.helpers import ROOT, output_of
from tests.hf.models import prompt, tiny

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TEXT = "\n".join(page.read_text("utf-8") for page in PAGES)
BLOCKS = re.findall(r"```python\n(.*?)```", TEXT, re.DOTALL)


# tests/cli/test_plan.py runs those that name a model, and tests/vllm those that need vLLM.
@pytest.mark.parametrize("code", [c for c in BLOCKS if not re.search("Llama-3.1|vllm", c)], ids=len)
def test_python_blocks_run(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ids = prompt(200)
    exec(
        code,
        {"model": tiny(), "inputs": {"input_ids": ids, "attention_mask": torch.ones_like(ids)}},
    )


def test_commands_parse():
    commands = re.findall(r"^kvstream (.*)", TEXT.replace("\\\n", ""), re.MULTILINE)
    assert len(commands) > 5
    for command in commands:
        make_parser().parse_args(shlex.split(command, comments=True))


def test_every_flag_that_is_mentioned_exists():
    (commands,) = (a for a in make_parser()._actions if isinstance(a, argparse._SubParsersAction))
    known = {flag for parser in commands.choices.values() for flag in parser._option_string_actions}
    for program in ("tests/simulated_gpu/__main__.py", "benchmarks/gpu_model.py"):
        known |= set(re.findall(r'"(--[a-z-]+)"', (ROOT / program).read_text("utf-8")))
    assert set(re.findall(r"`(--[a-z-]+)", TEXT)) <= known


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text("utf-8")):
        assert (page.parent / target).exists(), target


def test_the_public_names():
    names = ["KVStream", "StreamingCache", "dump_kv_select", "read_trace", "replay"]
    names += ["enable", "evaluate", "plan", "vllm_args"]
    assert kvstream_torch.__all__ == sorted(names)
    assert all(callable(getattr(kvstream_torch, name)) and name in TEXT for name in names)


def test_the_plain_decoder_needs_no_transformers():
    program = "import runpy, sys; sys.modules['transformers'] = None; "
    program += "runpy.run_path('examples/plain_decoder.py', run_name='__main__')"
    assert re.search(r"misses=[1-9]", output_of("-c", program))
