"""A warm-up that takes more than predicted leads to smaller sizes."""

import weakref

import pytest
import torch

from kvstream_torch._base.options import Options
from kvstream_torch._memory.choose import choose
from kvstream_torch._memory.warm_up import checked
from tests.hf.models import build
from tests.simulated_gpu import card

pytestmark = pytest.mark.simulated
GPU = torch.device("cuda")


class Engine:
    """Takes the predicted buffers, and `greed` times the predicted working memory."""

    def __init__(self, job, greed):
        cost = job.cost
        working = greed * (cost.prefill + cost.decoding) / job.overrun
        self.buffers = torch.empty(cost.pools + cost.other_layers, dtype=torch.uint8, device=GPU)
        torch.empty(int(working), dtype=torch.uint8, device=GPU)


def warmed_up(greed, **given):
    def start(job):
        assert not engines  # the last one's memory is free again
        started.append(job)
        engines.add(engine := Engine(job, greed))
        return engine

    card.size, started, engines = 56 * 2**20, [], weakref.WeakSet()
    model = build("llama", max_position_embeddings=2**14).to(GPU)
    return checked(choose(model, Options(), **given), start, GPU)[0], started


def test_a_right_prediction_changes_nothing():
    job, started = warmed_up(0.99)
    assert [each.cost.on_device for each in started] == [job.cost.on_device]


@pytest.mark.parametrize("greed", [1.3, 4])  # the first passes, and the second runs out of memory
def test_a_low_prediction_shrinks_the_sizes_until_a_full_context_fits(greed):
    job, started = warmed_up(greed)
    assert job.fits and job.overrun >= greed * 0.99 and job.sizes.context == 2**14
    assert not started[0].changed(overrun=greed).fits


def test_given_sizes_are_refused_with_advice_and_not_changed():
    with pytest.raises(MemoryError, match=r"by its warm-up.* give chunk="):
        warmed_up(4, chunk=8192, context=2**14)
