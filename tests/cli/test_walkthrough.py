"""docs/walkthrough.md, run from top to bottom on a tiny model."""

import re
import shlex

import pytest

from tests.cli.running import json_of, kvstream
from tests.cli.serving import serving
from tests.helpers import ROOT

PAGE = (ROOT / "docs" / "walkthrough.md").read_text("utf-8")
BOOK = "".join(f"Chapter {number}, in which nothing happens.\n" for number in range(100))


@pytest.fixture
def page(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "book.txt").write_text(BOOK, encoding="utf-8")
    return PAGE.replace("meta-llama/Llama-3.1-8B-Instruct", str(folder)).replace(" 24k", " 3k")


def programs(page):
    return re.findall(r"```python\n(.*?)```", page, re.DOTALL)


def test_from_plan_to_serve(page, folder, capsys):
    commands = re.findall(r"^kvstream (.*--model.*)", page, re.MULTILINE)
    plan, evaluate, serve = map(shlex.split, commands)
    assert "It fits" in kvstream(*plan, "--context", "4k").out
    assert re.search(r"keys +\d+ of \d+.*\ncopying +\d+ of", kvstream(*evaluate).out)
    exec(programs(page)[1], {})
    assert int(re.search(r"(\d+) tokens were not read", capsys.readouterr().out)[1]) > len(BOOK)
    with serving(folder, *serve[1:]) as server:
        usage = server.chat(f"{BOOK}\n\nIs it long?").usage
    assert usage.prompt_tokens_details.cached_tokens > len(BOOK)


def test_four_bit_weights_are_planned_run_and_resumed(page):
    pytest.importorskip("bitsandbytes")
    exec(programs(page)[0], {})
    assert "counted at 4 bits" in kvstream("plan", "--model", "4-bit", "--context", 99).out
    command = ("generate", "--model", "4-bit", "--prompt", BOOK[:300], "--max-new-tokens", 2)
    first, second = (json_of(*command, "--reuse-dir", "prompts") for _ in range(2))
    assert first["reused_tokens"] == 0 and second["reused_tokens"] >= 300
