"""A run whose eviction policy had no choice says why, and prints a command in which it has."""

import pytest

from tests.cli.running import json_of
from tests.replay.traces import words_of


def advice_of(run):
    return next((note for note in run["notes"] if "eviction policy" in note), None)


@pytest.mark.parametrize(
    ("flags", "why"),
    [
        ("--kv-evict lrfu --kv-resident 32768", "attends to all of a short context"),
        ("--kv-resident 64", "more than the pool's 64 cells"),
        pytest.param("--context 32k --max-new-tokens 2", "fitted", marks=pytest.mark.slow),
    ],
)
def test_the_printed_command_tells_policies_apart(
    flags, why, folder, document, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    text = "--prompt-file", document, "--prompt", "-What's new?"
    run = json_of("generate", "--model", folder, *text, "--max-new-tokens", 32, *flags.split())
    cause, commands = advice_of(run).split("; to compare them: ")
    assert why in cause
    generate, replay = map(words_of, commands.split(" && "))
    again = json_of(*generate)
    assert advice_of(again) is None and not again["stats"]["overflows"]
    replayed = json_of(*replay)
    assert replayed["resident"] == again["resident"] and replayed["verdict"]["clear"]
    misses = [replayed["policies"][name]["misses"] for name in ("clock", "lrfu", "oracle")]
    assert misses[0] == again["stats"]["misses"] and len(set(misses)) == 3
