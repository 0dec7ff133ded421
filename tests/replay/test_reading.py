import json
import random
import shutil
import struct
import tracemalloc
import warnings
from pathlib import Path

import pytest

from kvstream_torch import read_trace, replay
from tests.cli.running import error_of, json_of, kvstream
from tests.helpers import ROOT
from tests.replay.traces import random_calls, record, write

GOOD = record(0, [1, 2, 3])  # 32 bytes


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (GOOD[:-1], "truncated"),
        (GOOD[:3], "truncated"),
        (GOOD[:8], "truncated"),
        (struct.pack("<ii", 0, 0) + GOOD, "k out of range"),
        (struct.pack("<ii", 0, 2**24 + 1), "k out of range"),
        (record(-1, [1]), "negative layer"),
        (record(0, [-1]), "negative block"),
        *((record(0, [1], [w]), "weight") for w in (-1.0, float("nan"), float("inf"))),
        (b"This is a text file.\n", "not a trace"),
    ],
)
def test_a_bad_record_is_named_with_its_offset(tmp_path, bad, cause):
    (tmp_path / "trace").write_bytes(2 * GOOD + bad)
    line = error_of("replay", tmp_path / "trace")
    assert cause in line
    assert "byte offset 64" in line


def test_empty_and_missing_files(tmp_path):
    assert "no trace file" in error_of("replay", tmp_path / "trace")
    (tmp_path / "trace").touch()
    assert "empty at byte offset 0" in error_of("replay", tmp_path / "trace")


@pytest.mark.filterwarnings("ignore:dropped a truncated record")
def test_allow_truncated(tmp_path):
    (tmp_path / "trace").write_bytes(2 * GOOD + GOOD[:-3])
    assert json_of("replay", tmp_path / "trace", "--allow-truncated")["calls"] == 2


def test_untidy_ids_are_sorted_and_merged_with_a_note(tmp_path):
    (tmp_path / "trace").write_bytes(record(7, [5, 2, 5], [1, 2, 3]) + GOOD)
    with pytest.warns(UserWarning, match="sorted and merged"):
        first, second = read_trace(tmp_path / "trace")
    assert (first.pool, first.pages.tolist(), first.weights.tolist()) == (7, [2, 5], [2, 4])
    assert second.pages.tolist() == [1, 2, 3]


def test_version_1_opens():
    report = replay(ROOT / "tests" / "fixtures" / "version1" / "trace.bin")
    assert (report["calls"], report["slots"], report["lookups"]) == (8, 16, 80)


@pytest.mark.parametrize("suffix", [".json", ".JSON"])
def test_a_sidecar_in_either_case(tmp_path, suffix):
    kept = ROOT / "tests" / "fixtures" / "version1" / "trace.bin"
    trace = shutil.copy(kept, tmp_path / "TRACE.BIN")
    assert "there is no" in kvstream("replay", trace).err
    sidecar = shutil.copy(f"{kept}.json", f"{trace}{suffix}")
    assert replay(trace) == replay(kept) and "there is no" not in kvstream("replay", trace).err
    assert f"is a sidecar; name the trace beside it, {trace}" in error_of("replay", sidecar)


def test_fuzzed_traces_and_sidecars_give_a_result_or_a_clear_error(tmp_path):
    rng, path = random.Random(0), tmp_path / "trace"
    trace = write(path, random_calls(0, count=12)).read_bytes()
    sidecar = json.loads((ROOT / "tests/fixtures/version1/trace.bin.json").read_text())
    odd = [None, -1, 0, 2**30, 10**400, 1e308, "x", [], {}, [[]], [{}], True, {"a": "b"}]
    outcomes = set()
    replay(path, slots=3)  # compiles
    tracemalloc.start()
    for trial in range(600):
        data, text = bytearray(trace), json.dumps(sidecar)
        if trial % 2:
            data[rng.randrange(len(data))] = rng.choice([0, 1, 127, 128, 255])
            data = data[: rng.choice([None, rng.randrange(len(data))])]
        else:
            text = json.dumps(sidecar | {rng.choice(list(sidecar)): rng.choice(odd)})
            text = rng.choice([text, text, text[: rng.randrange(len(text))], "[" * 10**5])
        path.write_bytes(data)
        Path(f"{path}.json").write_text(text)
        try:
            with warnings.catch_warnings(action="ignore"):
                outcomes.add(type(replay(path)))
        except ValueError as error:
            assert str(path) in str(error)
            outcomes.add(ValueError)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert outcomes == {dict, ValueError}
    assert peak < 2**27  # the sidecar reader's own cap is half of this
