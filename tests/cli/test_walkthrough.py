"""docs/walkthrough.md, run from top to bottom on a tiny model."""

import re
import shlex

from tests.cli.running import kvstream
from tests.cli.serving import serving
from tests.helpers import ROOT

PAGE = (ROOT / "docs" / "walkthrough.md").read_text("utf-8")


def test_from_plan_to_serve(folder, tmp_path, monkeypatch, capsys):
    page = PAGE.replace("meta-llama/Llama-3.1-8B-Instruct", str(folder)).replace(" 24k", " 3k")
    plan, evaluate, serve = map(shlex.split, re.findall(r"^kvstream (.*)", page, re.MULTILINE))
    (code,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    book = "".join(f"Chapter {number}, in which nothing happens.\n" for number in range(100))
    (tmp_path / "book.txt").write_text(book, encoding="utf-8")

    assert "It fits" in kvstream(*plan).out
    assert re.search(r"answered +keys +copying", kvstream(*evaluate).out)
    exec(code, {})
    assert int(re.search(r"(\d+) tokens were not read", capsys.readouterr().out)[1]) > len(book)
    with serving(folder, *serve[1:]) as server:
        usage = server.chat(f"{book}\n\nIs it long?").usage
    assert usage.prompt_tokens_details.cached_tokens > len(book)
