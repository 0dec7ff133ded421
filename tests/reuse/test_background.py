"""The thread that calls the library never waits for the disk."""

import errno
import os
import subprocess
import sys
import threading
import warnings
import weakref
from unittest.mock import patch

import pytest
import torch
from filelock import FileLock

from kvstream_torch._base.ram import RamLimit, held_ram
from kvstream_torch._reuse import files, writes
from kvstream_torch._reuse.folder import Folder
from kvstream_torch._run.generation import Generation
from kvstream_torch._run.opening import choose_job, open_engine
from kvstream_torch._run.sampling import Sampler, Sampling
from tests.helpers import ROOT
from tests.hf.models import build, prompt
from tests.reuse.keeping import PATIENCE, Keeper, all_same, contents_of
from tests.reuse.test_tiers import documents, stored


def full_disk():
    return patch.object(os, "fsync", side_effect=OSError(errno.ENOSPC, "No space left on device"))


def test_a_held_lock_delays_only_the_write(tmp_path):
    keeper, (old, new) = Keeper(build("llama"), tmp_path, ram=0), documents(2, 400)
    keeper.keep(old)
    keeper.settle()
    with FileLock(tmp_path / "v4" / "lock"):
        keeper.keep(new)
        assert keeper.find(old).length == 400
        assert Keeper(keeper.model, tmp_path).find(old).length == 400  # nor does starting wait
        assert keeper.library.busy and len(stored(tmp_path, "*.prompt")) == 1
    keeper.library.flush()
    assert len(stored(tmp_path, "*.prompt")) == 2


def test_the_engine_answers_and_resumes_while_the_lock_is_held(tmp_path):
    model, (old, new) = build("llama"), documents(2, 400)
    opened = open_engine(model, choose_job(model, {}, context=512, reuse_ram=0), reuse_dir=tmp_path)

    def answered(*asked):
        generations = []
        for ids, tokens in asked:
            ids = ids[0].tolist()
            generations.append(Generation(ids, tokens, Sampler(Sampling(temperature=0), ids)))
            opened.engine.submit(generations[-1])
        opened.engine.drain()
        return [(each.reused, len(each.tokens)) for each in generations]

    answered((old, 1))
    opened.engine.library.flush()
    with FileLock(tmp_path / "v4" / "lock"), warnings.catch_warnings(action="error"):
        assert answered((old, 20), (new, 1)) == [(399, 20), (0, 1)]
        assert len(stored(tmp_path, "*.prompt")) == 1
    opened.close()
    assert len(stored(tmp_path, "*.prompt")) == 2


def test_files_are_opened_on_other_threads_and_pages_are_freed_on_ours(tmp_path):
    keeper, ids = Keeper(build("gemma3_text"), tmp_path, ram=0), prompt(400)
    openers, freers, opened = set(), set(), files.open_archive
    snapshots, checkpoints = keeper.read(ids)
    weakref.finalize(snapshots[1].groups[0], lambda: freers.add(threading.current_thread()))
    keeper.library.keep(keeper.scope(), ids[0].int().numpy(), snapshots, checkpoints)
    del snapshots

    def watched(*args, **kwargs):
        openers.add(threading.current_thread())
        return opened(*args, **kwargs)

    keeper.library.flush()
    with patch.object(files, "open_archive", watched):
        assert keeper.find(ids).length == 400
    keeper.settle()
    assert freers == {threading.current_thread()} and openers and not openers & freers


def test_a_lookup_waits_for_its_own_earlier_turn_and_no_other_write(tmp_path):
    keeper, (ours, theirs) = Keeper(build("llama"), tmp_path, ram=0), documents(2, 100)
    with FileLock(tmp_path / "v4" / "lock"), patch.object(writes, "_SECONDS_A_TOKEN", PATIENCE):
        keeper.keep(ours)
        assert keeper.find(theirs).length == keeper.find(ours, "another").length == 0
        lookup = keeper.library.look_up(keeper.scope(), ours[0].int().numpy())
        assert lookup.poll() is None
    assert keeper.outcome(lookup).length == 100


def test_writes_that_fall_far_behind_are_dropped_oldest_first(tmp_path, monkeypatch):
    monkeypatch.setattr(writes, "_LATE_SECONDS", 0)
    monkeypatch.setattr(writes, "_LATE_BYTES", 0)
    keeper, texts = Keeper(build("llama"), tmp_path, ram=0), documents(5, 100)
    with FileLock(tmp_path / "v4" / "lock"), pytest.warns(UserWarning, match="slow or locked"):
        for ids in texts:
            keeper.keep(ids)
    keeper.settle()
    assert [keeper.find(ids).length for ids in texts[1:]] == [0, 0, 0, 100]


def test_a_full_disk_makes_no_request_list_or_reopen_the_folder(tmp_path):
    keeper, (old, *new) = Keeper(build("llama"), tmp_path, ram=0), documents(3, 400)
    keeper.keep(old)
    keeper.settle()
    before, synced = stored(tmp_path), [None, OSError(errno.ENOSPC, "No space")] * 2
    with patch.object(os, "fsync", side_effect=synced), patch.object(Folder, "listing", None):
        for ids in new:  # its segment is written, and its own file is not
            with pytest.warns(UserWarning, match="No space"):
                keeper.keep(ids)
                keeper.settle()
        assert keeper.find(old).length == 400
    assert stored(tmp_path) == before


def test_a_prompt_that_is_evicted_while_it_is_read_is_only_a_miss(tmp_path):
    keeper, ids, read = Keeper(build("llama"), tmp_path, ram=0), prompt(400), files.read_layer
    keeper.keep(ids)
    keeper.settle()

    def evicted(*args):
        for path in stored(tmp_path):
            path.unlink()
        return read(*args)

    with patch.object(files, "read_layer", evicted), warnings.catch_warnings(action="error"):
        assert keeper.find(ids).length == 0


def test_a_lookup_that_runs_out_of_memory_goes_on_when_there_is_more(tmp_path):
    keeper, ids = Keeper(build("llama", head_dim=16), tmp_path, ram=0), prompt(400)
    keeper.keep(ids)
    keeper.settle()
    lookup, limit = keeper.library.look_up(keeper.scope(), ids[0].int().numpy()), RamLimit(0)
    with pytest.raises(MemoryError):
        keeper.outcome(lookup)
    limit.close()
    assert keeper.outcome(lookup).length == 400


@pytest.mark.slow
def test_writes_are_finished_at_exit(tmp_path):
    program = f"""
import os, time
from tests.reuse.test_background import *
os.fsync = lambda file: time.sleep(1)
Keeper(build("llama"), {str(tmp_path)!r}).keep(prompt(400))
"""
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)
    assert len(stored(tmp_path, "*.prompt")) == 1


@pytest.mark.parametrize(("family", "in_folder"), [("llama", True), ("qwen3_5_text", False)])
def test_a_parked_sequence_frees_its_ram_and_returns_with_the_same_bits(
    tmp_path, family, in_folder
):
    keeper = Keeper(build(family), tmp_path if in_folder else None, evict="forecast", budget=256)
    before, (snapshots, checkpoints) = held_ram(), keeper.read(prompt(700))
    wanted, running = contents_of(snapshots), held_ram()
    parked = keeper.library.park(snapshots, checkpoints)
    del snapshots
    keeper.settle()
    assert held_ram() <= before < running
    keeper.library.clear()
    assert not stored(tmp_path)
    snapshots, returned = keeper.outcome(parked)
    assert all_same(contents_of(snapshots), wanted)
    leaves = torch.utils._pytree.tree_leaves
    for ours, theirs in zip(leaves(returned), leaves(checkpoints), strict=True):
        assert torch.equal(ours, theirs) if torch.is_tensor(ours) else ours == theirs


def test_a_sequence_that_the_disk_cannot_take_stays_in_ram():
    keeper = Keeper(build("llama"))
    snapshots, _ = keeper.read(prompt(200))
    with full_disk(), pytest.warns(UserWarning, match="stays in RAM"):
        parked = keeper.library.park(snapshots, None)
        keeper.settle()
    assert parked.poll() == (snapshots, None)
