import pytest

from kvstream_torch import replay
from kvstream_torch._cli import plots
from tests.cli.running import error_of, json_of, kvstream
from tests.helpers import output_of
from tests.replay.traces import random_calls, write


@pytest.fixture
def trace(tmp_path):
    return write(tmp_path / "trace", random_calls(0, count=600))


def test_a_sweep_runs_from_the_widest_call_to_the_compulsory_floor(trace):
    sweep = json_of("replay", trace, "--sweep")["sweep"]
    assert sweep["slots"][0] == 8
    assert sum(name.startswith("lrfu@") for name in sweep["miss_pct"]) > 2
    assert all(rates[-1] == sweep["compulsory_pct"] for rates in sweep["miss_pct"].values())
    single = replay(trace, slots=sweep["slots"][3])["policies"]["lru"]["hit_pct"]
    assert sweep["miss_pct"]["lru"][3] == pytest.approx(100 - single, abs=0.06)
    assert "lrfu@64" in kvstream("replay", trace, "--sweep").out


def test_python_gets_the_commands_sweep_and_target(trace):
    printed = json_of("replay", trace, "--kv-resident", 50, "--sweep", "--target-hit", 80)
    assert printed == replay(trace, resident=50, sweep=True, target_hit=80)
    assert (printed["slots"], printed["resident"]) == (13, 52)  # whole pages, as in a live pool
    assert "52 resident cells" in kvstream("replay", trace, "--slots", 13).out
    with pytest.raises(ValueError, match="only one"):
        replay(trace, resident=52, slots=13)


def test_the_target_is_the_smallest_pool_that_reaches_it(trace):
    target = json_of("replay", trace, "--target-hit", 80, "--page", 16, "--bytes", "1m")["target"]

    def hit_rate(slots):
        report = replay(trace, slots=slots, decay_every=int(target["half_life"] or 64))
        return 1 - report["policies"][target["evict"]]["misses"] / report["lookups"]

    assert hit_rate(target["slots"]) >= 0.8 > max(map(hit_rate, range(1, target["slots"])))
    assert target["device_mib"] == target["slots"]
    flags = f"--kv-evict {target['evict']} --kv-resident {16 * target['slots']}"
    assert flags in kvstream("replay", trace, "--target-hit", 80, "--page", 16).out
    assert "compulsory" in error_of("replay", trace, "--target-hit", 99.9)


def test_a_plot(trace, tmp_path):
    pytest.importorskip("matplotlib")
    assert kvstream("replay", trace, "--plot", tmp_path / "sweep.png").status == 0
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")
    assert "no folder" in error_of("replay", trace, "--plot", tmp_path / "absent" / "sweep.png")


def test_replay_imports_neither_torch_nor_transformers(trace):
    program = (
        "import sys, kvstream_torch._cli as cli; cli.main(sys.argv[1:]); "
        "print({'torch', 'transformers', 'triton'} & set(sys.modules))"
    )
    assert output_of("-c", program, "replay", trace, "--sweep").endswith("set()\n")


@pytest.mark.parametrize("values", [(5.8, 10.2), (2.1, 4.9), (130, 19000)])
def test_any_range_gets_readable_ticks(values):
    panel = pytest.importorskip("matplotlib.figure").Figure().subplots()
    panel.plot([1, 2], values, label="clock")
    plots._scale_axes(panel, [1, 2])
    assert sum(values[0] <= tick <= values[1] for tick in panel.get_yticks()) >= 3
