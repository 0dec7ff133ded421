import random
from types import SimpleNamespace

import pytest
import torch

from benchmarks import plain_replay
from kvstream_torch._base.options import Options
from kvstream_torch._stream.pool import Pool
from kvstream_torch.kernels.backend import load_kernels
from kvstream_torch.kernels.buffers import Call, Misses, Step
from kvstream_torch.kernels.policy import POLICIES
from tests.helpers import BACKENDS, TRITON, device_of

STATE = ("slot_of", "page_in", "used", "cursor", "scores", "gain", "counters")


class Resolver:
    def __init__(self, backend, evict, slots, pages, pools=1, half_life=64):
        self.kernels, self.device, self.pages = load_kernels(backend), device_of(backend), pages
        options = Options.parse(evict=evict, resident=16 * slots, half_life=half_life)
        self.pool = Pool((1, pools), 16, options, self.device)
        self.pool.fit(pages)

    def __call__(self, *calls, nearness=None):
        """One list of pages for each pool. Returns each pool's misses."""

        def ints(values):
            return torch.tensor([values], dtype=torch.int32, device=self.device)

        called = ints([[*call, *[0] * (self.pages - len(call))] for call in calls])
        nearness = (torch.zeros(called.shape) if nearness is None else nearness).to(self.device)
        counts, sealed = ints([len(call) for call in calls]), ints([self.pages] * len(calls))
        misses = Misses(torch.full_like(called, -7), ints([-7] * len(calls)))
        call = Call(called, counts, sealed, weights=nearness, nearness=nearness)
        step = Step(ints([0, 0, 1]))
        self.kernels.resolve(self.pool, SimpleNamespace(step=step, call=call, misses=misses))
        lists = zip(misses.pages[0], misses.counts[0], strict=True)
        return [missed[:count].tolist() for missed, count in lists]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("pages", "evict", "misses"),
    [
        ([0, 0, 1, 0, 2, 0, 3, 0, 4, 0], "clock", 7),
        ([0, 0, 1, 0, 2, 0, 3, 0, 4, 0], "lrfu", 5),
        ([0, 0, 0, 1, 2, 0], "clock", 4),
        ([0, 0, 0, 1, 2, 0], "lrfu", 3),
    ],
)
def test_hand_traces(backend, pages, evict, misses):
    resolve = Resolver(backend, evict, slots=2, pages=5)
    for page in pages:
        resolve([page])
    assert resolve.pool.counters[0, 0].tolist() == [len(pages), misses, 0]


@pytest.mark.parametrize("backend", ["cpu", TRITON])
@pytest.mark.parametrize("evict", POLICIES)
@pytest.mark.parametrize(("slots", "calls"), [(1, 8), (7, 20), (1100, 4)])
def test_every_call_keeps_the_properties_and_the_references_state(backend, evict, slots, calls):
    rng, pages = random.Random(slots), 2 * slots + 3
    ours, reference = (
        Resolver(name, evict, slots, pages, pools=2, half_life=0.25)  # the gain wraps every 8 calls
        for name in (backend, "reference")
    )
    for _ in range(calls * (5 if backend == "cpu" else 1)):
        widths = [rng.randint(0, slots * 5 // 4 + 1) for _ in range(2)]
        call = [sorted(rng.sample(range(pages), width)) for width in widths]
        nearness = torch.randint(3, (1, 2, pages)) / 2  # many ties
        before = ours.pool.slot_of[0].tolist()
        assert ours(*call, nearness=nearness) == reference(*call, nearness=nearness)
        ours.pool.check()
        for name in STATE:
            assert torch.equal(getattr(ours.pool, name).cpu(), getattr(reference.pool, name)), name
        for named, old, new in zip(call, before, ours.pool.slot_of[0].tolist(), strict=True):
            assert all(new[page] == old[page] for page in named if old[page] >= 0)
            assert sum(new[page] >= 0 for page in named) == min(len(named), slots)


@pytest.mark.parametrize("evict", ["clock", "lrfu"])
@pytest.mark.parametrize("slots", [1, 3, 10, 25])
def test_misses_match_the_definition(evict, slots):
    rng = random.Random(slots)
    calls = [sorted({int(40 * rng.random() ** 2) for _ in range(6)}) for _ in range(300)]
    resolve = Resolver("cpu", evict, slots, 40)
    misses = sum(len(resolve(call)[0]) for call in calls)
    assert misses == plain_replay.misses(evict, [(call, []) for call in calls], slots)


@pytest.mark.parametrize("backend", BACKENDS)
def test_lrfu_scores_survive_eviction_and_ties_go_to_the_least_recent(backend):
    resolve = Resolver(backend, "lrfu", slots=2, pages=6)
    for call in ([1], [0], [2]):
        resolve(call)
    assert resolve.pool.page_in.flatten().tolist() == [2, 0]
    for call in ([0], [3, 4], [0], [5]):  # 0 earns a score, is forced out, and returns with it
        resolve(call)
    assert sorted(resolve.pool.page_in.flatten().tolist()) == [0, 5]


@pytest.mark.parametrize("backend", BACKENDS)
def test_forecast_keeps_a_near_miss(backend):
    resolve = Resolver(backend, "forecast", slots=2, pages=3)
    for page, near in ((0, [1, 0, 0]), (1, [0.9, 1, 0]), (2, [0.9, 0, 1])):
        resolve([page], nearness=torch.tensor([[near]]).float())
    assert resolve.pool.page_in.flatten().tolist() == [0, 2]


@pytest.mark.parametrize("backend", BACKENDS)
def test_lrfu_is_sound_after_more_lookups_than_int32_holds(backend):
    young, old = (Resolver(backend, "lrfu", slots=3, pages=8) for _ in range(2))
    old.pool.cursor += 2**32 - 5
    old.pool.gain *= 2.0**32
    for call in ([0, 1], [0], [2], [3], [0, 4], [5], [4], [6], [0, 4]):
        assert young(call) == old(call)
    old.pool.check()


def test_clock_allocates_no_scores():
    assert Resolver("cpu", "clock", 4, 9).pool.scores.numel() == 0


def test_the_checker_notices_maps_that_disagree():
    resolve = Resolver("cpu", "clock", 2, 4)
    resolve([1, 2])
    resolve.pool.page_in[0, 0, 0] = 3
    with pytest.raises(AssertionError):
        resolve.pool.check()
