import json

import pytest

from benchmarks import plain_replay
from kvstream_torch import read_trace, replay
from kvstream_torch._traces.policies import POLICIES
from tests.cli.running import json_of, kvstream
from tests.helpers import data_file
from tests.replay.traces import random_calls, write


def misses(report):
    return {name: report["policies"][name]["misses"] for name in POLICIES}


@pytest.mark.parametrize(
    ("flags", "clock", "lru", "oracle"),
    [
        ("scan --calls 400 --width 100 --slots 1024", 40_000, 40_000, 40_000),
        (
            "spotty --calls 2000 --width 32 --oneshot 8 --universe 20000 --slots 48",
            8038,
            8016,
            8016,
        ),
        ("loop --calls 1000 --width 64 --universe 400 --slots 128", 32_032, 32_032, 25_696),
        ("intermittent --calls 1000 --width 32 --oneshot 48 --slots 64", 2071, 2071, 2071),
        ("agent --calls 2000 --tail 96 --task 96 --slots 128", 216_874, 216_874, 216_874),
    ],
)
def test_synthetic_patterns(flags, clock, lru, oracle):
    report = json_of("replay", "--layers", 1, "--synthetic", *flags.split())
    assert list(misses(report).values()) == [clock, lru, lru, lru, oracle]


@pytest.mark.parametrize(
    ("pages", "expected"),
    [([0, 0, 1, 0, 2, 0, 3, 0, 4, 0], [7, 5, 5, 5, 5]), ([0, 0, 0, 1, 2, 0], [4, 4, 3, 3, 3])],
)
def test_hand_traces(tmp_path, pages, expected):
    trace = write(tmp_path / "trace", [([page],) for page in pages])
    assert list(misses(replay(trace, slots=2)).values()) == expected


@pytest.mark.parametrize("name", ["granite-32k.bin", "smollm2-8k.bin"])
def test_real_traces(name):
    trace = read_trace(data_file(name))
    for slots, expected in json.loads(data_file("expected-misses.json").read_text())[name].items():
        report = replay(trace, slots=int(slots))
        assert all(report[key] == expected[key] for key in ("calls", "lookups", "unique"))
        assert misses(report)["clock"] == expected["misses"]["clock"]
        assert misses(report) == pytest.approx(expected["misses"], rel=0.01)


@pytest.mark.parametrize("slots", [1, 3, 8, 13, 30, 100])
@pytest.mark.parametrize("seed", range(3))
def test_policies_match_their_definitions_and_respect_the_bounds(tmp_path, seed, slots):
    calls = random_calls(seed)
    report = replay(write(tmp_path / "trace", calls), slots=slots, decay_every=16)
    found = misses(report)
    assert found == {name: plain_replay.misses(name, calls, slots, every=16) for name in POLICIES}
    assert report["unique"] <= found["oracle"] == min(found.values())


def test_lrfu_stays_sound_over_millions_of_calls(tmp_path):
    """Page 0 is asked for twice in every four calls; the others push it out unless it scores."""
    cycle = write(tmp_path / "trace", [([page],) for page in (0, 0, 1, 2)]).read_bytes()
    (tmp_path / "trace").write_bytes(cycle * 500_000)
    found = misses(replay(tmp_path / "trace", slots=2))
    assert found["lrfu"] == found["lrfu-weighted"] == 1 + 2 * 500_000


def test_the_report_and_an_overflow(tmp_path):
    trace = write(tmp_path / "trace", [([0, 1, 2],)] * 2)
    report = json_of("replay", trace, "--slots", 2, "--bytes", "512k")
    row = {"misses": 4, "hit_pct": 33.3, "read_mib": 2.0, "over_compulsory": 1, "overflows": 2}
    assert report["policies"]["clock"] == row
    assert report["policies"]["compulsory"]["hit_pct"] is None
    assert "OVERFLOW (too few resident cells)" in kvstream("replay", trace, "--slots", 2).out
    assert "OVERFLOW" not in kvstream("replay", trace, "--slots", 3).out


def test_the_size_of_ids_does_not_matter(tmp_path):
    calls = random_calls(0)
    huge = [([2**31 - 1 - 10**7 * (60 - page) for page in pages], w) for pages, w in calls]
    small, large = write(tmp_path / "small", calls), write(tmp_path / "large", huge, 2**31 - 1)
    assert replay(small, slots=9) == replay(large, slots=9)
