"""Kept and parked sequences on the simulated GPU. The disk's threads leave it alone."""

import threading

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kvstream_torch._hf.identity import ModelState
from kvstream_torch._reuse.background import Background
from tests.gpu.models import HYBRID, SPARSE, model_of
from tests.hf.models import prompt
from tests.reuse.keeping import Keeper, all_same, contents_of
from tests.simulated_gpu import card


class Watch(TorchDispatchMode):
    def __init__(self, seen):
        super().__init__()
        self.seen = seen

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        self.seen |= {t.device.type for t in tree_leaves((args, result)) if torch.is_tensor(t)}
        return result


@pytest.fixture
def devices_in_background(monkeypatch):
    seen, run, synchronize = set(), Background._run, torch.cuda.synchronize

    def watched(*args):
        with Watch(seen):
            run(*args)

    def waits(*args):
        if threading.current_thread() is not threading.main_thread():
            seen.add("a wait")
        synchronize(*args)

    monkeypatch.setattr(Background, "_run", watched)
    monkeypatch.setattr(torch.cuda, "synchronize", waits)
    return seen


def test_a_sequence_leaves_the_device_and_returns_by_each_way(tmp_path, devices_in_background):
    keeper, ids = Keeper(model_of(HYBRID), tmp_path, **SPARSE), prompt(400)
    library, (snapshots, checkpoints) = keeper.library, keeper.read(ids)
    wanted, group = contents_of(snapshots), snapshots[1].groups[0].digest.nbytes
    library.keep(keeper.scope(), ids[0].int().numpy(), snapshots, checkpoints)
    parked = library.park(snapshots, checkpoints)
    del snapshots
    keeper.settle()
    held = torch.cuda.memory_allocated()
    assert library.device_bytes > group
    assert [library.free_device(), library.free_device(), library.device_bytes] == [True, False, 0]
    assert torch.cuda.memory_allocated() < held - group
    assert all_same(contents_of(keeper.find(ids).snapshots), wanted)
    assert library.push_out()
    assert all_same(contents_of(keeper.find(ids).snapshots), wanted)
    assert all_same(contents_of(keeper.outcome(parked)[0]), wanted)
    assert devices_in_background == {"cpu"}


def test_the_weights_are_summed_on_the_device_as_on_a_cpu():
    model, twin = model_of(), model_of(device="cpu")
    with card.counting() as counts:
        state = ModelState(model)
    assert counts.waits <= 4 < len(model.state_dict())
    assert state.identity(model)["weights"] == ModelState(twin).identity(twin)["weights"]
