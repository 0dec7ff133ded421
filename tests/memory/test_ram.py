"""The limit on RAM, and what the system has left."""

import errno
import subprocess
import sys
from contextlib import closing

import pytest
import torch

from kvstream_torch import KVStream
from kvstream_torch._base import ram
from kvstream_torch._base.advice import naming_flags, setting
from tests.helpers import random_qkv

MIB, GIB = 2**20, 2**30


def test_memory_counts_once_and_until_its_last_view_goes():
    before = ram.held_ram()
    pages = torch.frombuffer(ram.mapped(MIB), dtype=torch.uint8)[:5]
    state = ram.counted(ram.counted(torch.empty(1000))[:5])
    assert ram.held_ram() - before == MIB + 4000
    del pages
    assert ram.held_ram() - before == 4000
    del state
    assert ram.held_ram() == before


def test_a_sequence_stops_at_the_limit_unchanged_and_goes_on_without_it():
    stream, (_, k, v) = KVStream(2, 32), random_qkv(300)
    with closing(ram.RamLimit(most := ram.held_ram() + MIB // 2)):
        with pytest.raises(MemoryError, match="raise ram, or"):
            for count in range(100):  # noqa: B007
                stream.append(k, v)
        assert stream.length == 300 * count and most - MIB // 4 < ram.held_ram() <= most
    stream.append(k, v)


def test_small_steps_and_retries_never_pass_what_is_free(monkeypatch):
    taken = []
    monkeypatch.setattr(ram, "available_ram", lambda: 20 * MIB - sum(taken))
    monkeypatch.setattr(ram, "_unchecked", 0)
    for _ in range(100):
        try:
            ram.check_ram(MIB)
        except MemoryError:
            continue
        taken.append(MIB)
    assert len(taken) == 20


V2 = {"memory.max": 8 * GIB, "memory.current": 3 * GIB, "memory.stat": f"active_file {GIB}"}
V1 = {
    "memory.limit_in_bytes": 8 * GIB,
    "memory.usage_in_bytes": 3 * GIB,
    "memory.stat": f"inactive_file 0\ntotal_inactive_file {GIB}",
}


@pytest.mark.parametrize(
    ("own", "folders"),
    [
        ("0::/slurm/job/step", {"slurm/job": V2, "slurm/job/step": V2 | {"memory.max": "max"}}),
        ("0::/a.service", {"a.service": V2 | {"memory.max": "max", "memory.high": 8 * GIB}}),
        ("0::/", {"": V2}),
        ("4:memory:/slurm/job\n3:cpu:/\n0::/", {"memory/slurm/job": V1}),
        ("4:memory:/docker/unseen", {"memory": V1}),
    ],
)
def test_the_limit_of_the_own_cgroup_or_one_above_it(own, folders, tmp_path, monkeypatch):
    folders = {f"cgroup/{name}": files for name, files in folders.items()}
    folders |= {"proc": {"meminfo": f"MemAvailable: {64 * MIB} kB"}, "proc/self": {"cgroup": own}}
    for folder, files in folders.items():
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (tmp_path / folder / name).write_text(f"{text}\n")
    monkeypatch.setattr(ram, "_PROC", tmp_path / "proc")
    monkeypatch.setattr(ram, "_CGROUP", tmp_path / "cgroup")
    monkeypatch.setattr(ram, "_untouched", set())
    assert ram.available_ram() == 6 * GIB - 64 * MIB


@pytest.mark.parametrize("limit", ["RLIMIT_AS", "RLIMIT_DATA"])
def test_the_guard_refuses_before_a_ulimit_does(limit):
    program = f"""
import resource
from kvstream_torch._base.ram import mapped
resource.setrlimit(resource.{limit}, (2**28, 2**28))
held = []
try:
    while True:
        held.append(mapped(2**20))
except MemoryError as error:
    print(len(held), error.__cause__)
"""
    count, cause = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert 128 < int(count) < 192 and cause == "None"


def test_every_kind_of_failed_allocation_is_recognised():
    with pytest.raises(RuntimeError) as real:
        torch.empty(2**60, dtype=torch.uint8)
    wrapped = ValueError("the weights cannot load")
    wrapped.__cause__ = MemoryError()
    failures = [real.value, wrapped, torch.OutOfMemoryError(), OSError(errno.ENOMEM, "")]
    texts = "CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED", "std::bad_alloc"
    assert all(map(ram.is_out_of_memory, [*failures, *map(RuntimeError, texts)]))
    others = ValueError("no tool 'out of memory'"), RuntimeError("shape"), OSError(errno.EIO, "")
    assert not any(map(ram.is_out_of_memory, others))


def test_advice_names_an_argument_or_a_flag():
    def named():
        return [setting("resident", 8192), setting("format", "q4"), setting("reuse_ram")]

    with naming_flags():
        assert named() == ["--kv-resident 8192", "--kv q4", "--reuse-ram"]
    assert named() == ["resident=8192", "format='q4'", "reuse_ram"]
