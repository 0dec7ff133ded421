from collections import deque

import pytest

from kvstream_torch import read_trace, replay
from tests.cli.running import error_of, json_of, kvstream
from tests.replay.traces import random_calls, record, write


class Lru:
    def __init__(self, slots):
        pass

    def observe(self, pages, weights):
        pages[:] = 0  # the arrays are the policy's to keep or change

    def evict(self, candidates, count):
        return candidates[:count]


@pytest.mark.parametrize("slots", [1, 3, 8, 13, 100])
def test_a_users_lru_and_belady_equal_the_built_in_ones(tmp_path, slots):
    calls = random_calls(0)

    class Belady:
        def __init__(self, slots):
            self.future = deque(pages for pages, _ in calls)

        def observe(self, pages, weights):
            assert pages.tolist() == self.future.popleft()
            assert weights.tolist() == calls[-len(self.future) - 1][1]

        def evict(self, candidates, count):
            def next_use(page):
                uses = (when for when, pages in enumerate(self.future) if page in pages)
                return next(uses, len(calls)), page

            return sorted(candidates.tolist(), key=next_use)[-count:]

    interleaved = (record(pool, *call) for call in calls for pool in (7, 2))
    (tmp_path / "trace").write_bytes(b"".join(interleaved))
    rows = replay(tmp_path / "trace", slots=slots, policies={"a": Lru, "b": Belady})["policies"]
    assert (rows["a"], rows["b"]) == (rows["lru"], rows["oracle"])


@pytest.mark.parametrize("victims", [[], [0], [0, 0], [0, 3], [0, 9], [0, 1, 2], None])
def test_a_wrong_choice_of_victims_is_refused(tmp_path, victims):
    trace = write(tmp_path / "trace", [([0, 1, 2],), ([3, 4],)])
    policy = type("Policy", (Lru,), {"evict": lambda *_: victims})
    with pytest.raises(ValueError, match="'mine' must return 2 distinct pages"):
        replay(trace, slots=3, policies={"mine": policy})


@pytest.mark.parametrize(
    ("policies", "words"),
    [
        ([Lru], "map names"),
        ({"lru": Lru}, "rename"),
        ({"a": Lru(1)}, "class"),
        ({"a": int}, "needs"),
    ],
)
def test_what_is_no_policy_is_refused(tmp_path, policies, words):
    with pytest.raises(ValueError, match=words):
        replay(write(tmp_path / "trace", [([0],)]), policies=policies)


OLDEST = """
from dataclasses import dataclass

@dataclass
class Oldest:
    slots: "int"
    def observe(self, pages, weights): pass
    def evict(self, candidates, count): return candidates[:count]

class Broken(Oldest):
    def evict(self, candidates, count): return {}[count]

if __name__ == "__main__":
    raise SystemExit
"""


@pytest.fixture
def study(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my policy.py").write_text(OLDEST, "utf-8-sig", newline="\r\n")
    (tmp_path / "typo.py").write_text("\nclass A")
    return "replay", write(tmp_path / "trace", random_calls(0)), "--slots", 12


def test_a_policy_in_a_file_joins_the_table_the_sweep_and_the_plot(study, tmp_path):
    pytest.importorskip("matplotlib")
    flags = *study, "--policy", "my policy.py:Oldest"
    result = json_of(*flags, "--plot", "sweep.svg")
    assert result["policies"]["Oldest"] == result["policies"]["lru"] != result["policies"]["clock"]
    assert result["sweep"]["miss_pct"]["Oldest"] == result["sweep"]["miss_pct"]["lru"]
    assert "Oldest" in (tmp_path / "sweep.svg").read_text()
    assert "Oldest misses" in kvstream(*flags).out


@pytest.mark.parametrize(
    ("policy", "words"),
    [
        ("lru", "such as fifo.py:Fifo"),
        ("absent.py:Oldest", "no file at absent.py"),
        ("my policy.py:oldest", "its policies are: Oldest, Broken"),
        ("my policy.py:Broken", "my policy.py, line 11: KeyError"),
        ("typo.py:A", "typo.py, line 2"),
    ],
)
def test_a_fault_in_a_policys_file_is_named(study, policy, words):
    assert words in error_of(*study, "--policy", policy)


def test_a_trace_in_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write(tmp_path / "trace", [([0],)])
    assert len(read_trace("~/trace")) == 1
