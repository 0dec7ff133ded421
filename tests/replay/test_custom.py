from collections import deque

import pytest

from kvstream_torch import read_trace, replay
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


def test_a_trace_in_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write(tmp_path / "trace", [([0],)])
    assert len(read_trace("~/trace")) == 1
