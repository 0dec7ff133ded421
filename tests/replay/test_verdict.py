"""A replay that cannot tell policies apart says why, and prints a command that can."""

import shlex

import pytest

from kvstream_torch import replay
from tests.cli.running import json_of, kvstream
from tests.helpers import data_file
from tests.replay.traces import random_calls, words_of, write


def distinct_counts(result):
    return len({result["policies"][name]["misses"] for name in ("clock", "lrfu", "oracle")})


@pytest.mark.parametrize(("cells", "why"), [("32k", "none evicts a page"), (4, "leave no choice")])
def test_the_printed_replay_tells_policies_apart(tmp_path, cells, why):
    calls = [call for call in random_calls(0, count=600) if len(call[0]) > 3]
    flags = "replay", write(tmp_path / "my trace", calls), "--kv-resident", cells, "--lambda", 0.25
    assert distinct_counts(json_of(*flags)) == 1
    *_, verdict, _, command = kvstream(*flags).out.splitlines()
    assert "cannot tell policies apart" in verdict and why in verdict
    assert "--lambda 0.25" in command
    again = json_of(*words_of(command))
    assert distinct_counts(again) == 3 and again["verdict"]["clear"]


def test_a_synthetic_pattern_is_replayed_again_as_it_was():
    flags = "replay --synthetic agent --layers 1 --calls 60 --universe 900"
    words = words_of(json_of(*flags.split())["verdict"]["command"])
    assert shlex.join(words[:-2]) == f"{flags} --json" and distinct_counts(json_of(*words)) == 3


def test_calls_that_ask_for_every_page_need_another_run(tmp_path):
    trace = write(tmp_path / "trace", [(range(3 + call // 16),) for call in range(40)])
    verdict = json_of("replay", trace)["verdict"]
    assert "No other size of pool" in verdict["text"] and "generate" in verdict["command"]


def test_a_verdict_gives_the_size_of_the_difference(tmp_path):
    trace = write(tmp_path / "trace", [([page],) for page in (0, 0, 0, 1, 2, 0)])
    text = "Against clock, lrfu misses 25.0% less, and oracle misses 25.0% less."
    assert replay(trace, slots=2)["verdict"] == {
        "text": text,
        "clear": True,
        "clearer_resident": None,
    }


def test_a_real_trace_in_a_pool_that_is_nearly_large_enough():
    verdict = replay(data_file("granite-32k.bin"), page=16, slots=1292)["verdict"]
    assert "can hardly tell policies apart: 96% of the misses are compulsory" in verdict["text"]
    assert 2048 < verdict["clearer_resident"] < 8192
