"""What is kept in RAM and on disk, and what goes first."""

import copy
import errno
import gc
import multiprocessing
import os
import random
import shutil
import warnings
from contextlib import nullcontext

import pytest
import torch

from kvstream_torch import StreamingCache, enable
from kvstream_torch._reuse import files, prefix
from kvstream_torch._reuse.folder import Folder
from kvstream_torch._stream.store import Store
from tests.helpers import SPARSE, same_bits
from tests.hf.models import build, prompt
from tests.reuse.asking import EXACT, joined, reused, settings
from tests.reuse.keeping import Keeper


def documents(count, tokens=600):
    """They differ from the first token on."""
    return [torch.cat([torch.tensor([[2 + i]]), prompt(tokens - 1)], 1) for i in range(count)]


def read(model, ids):
    return torch.stack(model.generate(ids, **settings(ids)).logits)


def stored(folder, pattern="*.*"):
    return sorted((folder / "v4").glob(pattern))


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize("format", ["int8", "q4"])
def test_a_restart_gives_the_bits_that_ram_gives(tmp_path, family, format):
    first, answers = prompt(900), []
    second = joined(first[:, :890], prompt(9))
    with enable(model := build(family), format=format, reuse_dir=tmp_path / "a", **SPARSE):
        read(model, first)
        shutil.copytree(tmp_path / "a", tmp_path / "b")
        answers.append(read(model, second))
    with enable(
        model := build(family), format=format, reuse_dir=tmp_path / "b", **SPARSE
    ) as switch:
        answers.append(read(model, second))
        assert switch.stats().reused_tokens > 880
    assert same_bits(*answers)


def test_disk_and_ram_give_the_same_bits_over_branching_requests(tmp_path):
    model, document, answers = build("llama"), prompt(702), []
    branch = joined(document[:, :560], prompt(200))  # it seals the second segment's end again
    prompts = [document, joined(document[:, :700], prompt(52))]
    prompts += [joined(document[:, :640], prompt(40))]  # which both of those serve equally
    prompts += [branch, joined(branch, prompt(9))]
    for where in ({}, {"reuse_ram": 0, "reuse_dir": tmp_path}):
        with enable(model, format="q4", **where):
            answers.append([read(model, ids) for ids in prompts])
    assert list(map(same_bits, *answers)) == [True] * 5


@pytest.mark.parametrize(("family", "tier"), [("gemma3_text", "ram"), ("qwen3_5_text", "disk")])
def test_a_system_prompt_outlives_long_chats(tmp_path, family, tier):
    model, system, counts = build(family), prompt(300), []
    where = {} if tier == "ram" else {"reuse_ram": 0, "reuse_dir": tmp_path}
    with enable(model, **where, **EXACT) as switch:
        # The first two chats open with the same words, so they part later than the third does.
        for opening, turns in ([2] * 9, 1), ([2] * 9, 5), ([3], 5), ([4], 1):
            chat = torch.cat([system, torch.tensor([opening])], 1)
            for turn in range(turns):
                chat = torch.cat([chat, prompt(40)], 1)
                with switch.request() as request:
                    chat = model.generate(chat, **settings(chat, new=2)).sequences
                counts += [request.reused] * (turn == 0)
    assert counts[:2] == [0, 0] and min(counts[2:]) >= 300 - 32


def test_a_request_neither_lists_the_folder_nor_opens_other_prompts(tmp_path, monkeypatch):
    model, texts = build("llama"), documents(4, 100)
    with enable(model, reuse_ram=0, reuse_dir=tmp_path, **EXACT):
        read(model, texts[0])
        monkeypatch.setattr(Folder, "listing", None)
        monkeypatch.setattr(files, "read_prompt", None)
        assert [reused(model, ids) for ids in texts] == [99, 0, 0, 0]


def test_another_model_or_option_is_a_miss(tmp_path):
    ids, counts = prompt(100), []
    for model, options in (
        (build("llama"), {}),
        (build("llama", seed=1), {}),
        (build("llama", hidden_act="gelu"), {}),
        (build("llama"), {"budget": 256}),
        (build("llama"), {"resident": 512, "evict": "lrfu"}),
    ):
        with enable(model, reuse_dir=tmp_path, **EXACT | options):
            counts.append(reused(model, ids))
    assert counts == [0, 0, 0, 0, 99]


def test_a_document_is_stored_once_and_privately(tmp_path):
    model, document = build("llama"), prompt(4000)
    with enable(model, reuse_dir=tmp_path / "new", format="fp16") as switch:
        read(model, torch.cat([document, prompt(20)], 1))
        before, inodes = switch.stats(), {p: p.stat().st_ino for p in stored(tmp_path / "new")}
        read(model, joined(document, prompt(20)))
        after = switch.stats()
        assert after.ram_bytes < 1.3 * before.ram_bytes
        assert after.disk_bytes < 1.2 * before.disk_bytes
        assert all(path.stat().st_ino == inode for path, inode in inodes.items())
        assert not any(path.stat().st_mode & 0o077 for path in tmp_path.rglob("*"))
        (notes := tmp_path / "new" / "v4" / "notes.txt").write_text("mine")
        switch.clear()
        assert stored(tmp_path / "new") == [notes]


@pytest.mark.parametrize("tier", ["ram", "disk"])
def test_the_least_recently_used_goes_first(tmp_path, tier):
    model, (a, b, c) = build("llama"), documents(3)
    where = {} if tier == "ram" else {"reuse_ram": 0, "reuse_dir": tmp_path}
    with enable(model, **where, **EXACT) as switch:
        read(model, a)
        size = getattr(switch.stats(), f"{tier}_bytes")
        switch.clear()
    with enable(model, **where | {f"reuse_{tier}": size * 5 // 2}, **EXACT):
        assert [reused(model, ids) for ids in (a, b, a, c, a, b)] == [0, 0, 599, 0, 599, 0]


@pytest.mark.parametrize("tier", ["ram", "disk"])
def test_a_sequence_over_the_limit_evicts_nothing(tmp_path, tier):
    model, (small,), large = (
        build("llama"),
        documents(1, 50),
        joined(prompt(1), prompt(4000))[:, 1:],
    )
    where = {} if tier == "ram" else {"reuse_ram": 0, "reuse_dir": tmp_path}
    with enable(model, **where | {f"reuse_{tier}": "1.5m"}, **EXACT):
        read(model, small)
        with pytest.warns(UserWarning, match=f"raise reuse_{tier}"):
            read(model, large)
        assert reused(model, small) == 49


def live_tensor_bytes():
    gc.collect()
    tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor]
    storages = [tensor.untyped_storage() for tensor in tensors if not tensor.is_meta]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def mixed_prompts(count):
    """New documents, edits, new questions and further turns, after one system prompt."""
    rng, earlier = random.Random(0), [system := prompt(150)]
    for _ in range(count):
        old = rng.choice(earlier)
        at = rng.randrange(1, old.shape[1])
        kinds = [
            (system, prompt(rng.randint(150, 600))),
            (old[:, :at], prompt(4), old[:, at:]),
            (old[:, :-10], prompt(25)),
            (old, prompt(25)),
        ]
        earlier = [*earlier[-7:], torch.cat(rng.choice(kinds), 1)]
        yield earlier[-1]


def test_mixed_requests_stay_within_the_limits(tmp_path):
    model, ram, disk = build("llama", num_hidden_layers=1), 2**20, 2**21
    live, in_ram, on_disk = [], [], []
    with enable(model, reuse_ram=ram, reuse_dir=tmp_path, reuse_disk=disk) as switch:
        for number, ids in enumerate(mixed_prompts(60)):
            read(model, ids)
            in_ram.append(switch.stats().ram_bytes)
            on_disk.append(sum(path.stat().st_size for path in stored(tmp_path)))
            if number in (0, 30, 59):
                live.append(live_tensor_bytes())
    assert ram / 2 < max(in_ram) <= ram
    assert disk / 2 < max(on_disk) <= disk
    assert ram / 4 < max(live) - live[0] <= 1.25 * ram  # freed groups wait for the next request
    assert switch.stats().reused_tokens > switch.stats().prompt_tokens / 2


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("kind", ["prompt", "pages", "state"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda path: flip(path, -50),
        lambda path: os.truncate(path, path.stat().st_size // 2),
        lambda path: os.truncate(path, 0),
    ],
    ids=["flipped", "half", "empty"],
)
def test_a_damaged_file_is_a_miss_and_is_replaced(tmp_path, kind, damage):
    model, ids = build("gemma3_text"), prompt(400)
    with enable(model, reuse_ram=0, reuse_dir=tmp_path, **EXACT):
        read(model, ids)
        for path in stored(tmp_path, f"*.{kind}"):
            damage(path)
        with pytest.warns(UserWarning, match="damaged"):
            assert reused(model, ids) == 0
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            assert reused(model, ids) >= 383


@pytest.mark.parametrize("error", [ValueError, TypeError, KeyError])
def test_a_failure_that_is_not_the_files_condemns_none(tmp_path, monkeypatch, error):
    def fail(*args):
        raise error("no fault of the file")

    model, ids = build("gemma3_text"), prompt(400)
    with enable(model, reuse_ram=0, reuse_dir=tmp_path, **EXACT):
        model.generate(ids, **settings(ids)).past_key_values.save(tmp_path / "cache")
        before = stored(tmp_path)
        with monkeypatch.context() as patch:
            patch.setattr(Store, "provide", fail)
            with pytest.raises(error, match=r"^'?no fault"):
                read(model, ids)
            with pytest.raises(error, match=r"^'?no fault"):
                StreamingCache.load(tmp_path / "cache", model)
        assert stored(tmp_path) == before
        assert reused(model, ids) >= 383


@pytest.mark.parametrize("kind", ["prompt", "pages", "state"])
@pytest.mark.parametrize("contents", [[], ["notes.txt"]])
def test_a_folder_in_a_files_place_is_moved_aside(tmp_path, kind, contents):
    model, ids = build("gemma3_text"), prompt(400)
    with enable(model, reuse_ram=0, reuse_dir=tmp_path, **EXACT):
        read(model, ids)
        for path in (paths := stored(tmp_path, f"*.{kind}")):
            path.unlink()
            path.mkdir()
            for name in contents:
                (path / name).write_text("mine")
        # Without its own file, a prompt looks as if another process had evicted it.
        with nullcontext() if kind == "prompt" else pytest.warns(UserWarning, match="missing"):
            assert reused(model, ids) == 0
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            assert reused(model, ids) >= 383
    assert len(list(tmp_path.rglob("notes.txt"))) == len(paths) * len(contents)


def test_a_file_under_anothers_name_is_a_miss(tmp_path):
    model, ids = build("llama"), prompt(700)
    with enable(model, reuse_ram=0, reuse_dir=tmp_path, **EXACT):
        read(model, ids)
        shutil.copyfile(*stored(tmp_path, "*.pages"))
        with pytest.warns(UserWarning, match="another name"):
            assert reused(model, ids) == 0


def test_a_full_disk_or_a_deleted_folder_costs_no_answer(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    model, (a, b) = build("llama"), documents(2)
    with enable(model, reuse_dir=tmp_path / "new", **EXACT):
        with monkeypatch.context() as patch, pytest.warns(UserWarning, match="No space"):
            patch.setattr(os, "fsync", fail)
            assert reused(model, a) == 0
        assert stored(tmp_path / "new") == []
        shutil.rmtree(tmp_path / "new")
        assert reused(model, b) == 0
        assert len(stored(tmp_path / "new", "*.prompt")) == 1


def share(folder, barrier, seed):
    torch.manual_seed(0)
    model, texts = build("llama"), documents(4, 400)
    with (
        warnings.catch_warnings(),
        enable(model, reuse_ram=0, reuse_dir=folder, reuse_disk="1200k", **EXACT),
    ):
        warnings.simplefilter("error", UserWarning)
        barrier.wait(300)
        torch.manual_seed(seed)
        counts = [reused(model, joined(texts[i], prompt(9))) for i in torch.randint(4, (20,))]
    assert max(counts) >= 400


def test_two_processes_share_a_folder(tmp_path):
    context = multiprocessing.get_context("spawn")
    barrier = context.Barrier(2)
    other = context.Process(target=share, args=(tmp_path, barrier, 1))
    other.start()
    try:
        share(tmp_path, barrier, 2)
    finally:
        other.join(300)
    assert other.exitcode == 0
    assert sum(path.stat().st_size for path in stored(tmp_path)) <= 1200 * 1024


def test_spare_checkpoints_go_before_any_sequence(monkeypatch):
    monkeypatch.setattr(prefix, "CHECKPOINT_TOKENS", 8)
    keeper, (old, new) = Keeper(build("gemma3_text")), documents(2, 200)
    library, sizes = keeper.library, []
    keeper.keep(old)
    snapshots, checkpoints = keeper.read(new)
    grid = {stop: copy.deepcopy(checkpoints[200]) for stop in range(8, 201, 8)}
    library.keep(keeper.scope(), new[0].int().numpy(), snapshots, grid)
    while keeper.find(old).length:
        sizes.append(library.ram_bytes)
        assert library.push_out()
    assert len(sizes) == 3 and sizes == sorted(set(sizes), reverse=True)
    assert keeper.find(new).length == 200 and 0 < keeper.find(new[:, :100]).length <= 100
    assert [library.push_out(), library.push_out(), library.ram_bytes] == [True, False, 0]

    small = Keeper(keeper.model, ram=sizes[0] // 2)  # too small for them all
    small.library.keep(small.scope(), new[0].int().numpy(), snapshots, grid)
    assert small.find(new).length == 200
