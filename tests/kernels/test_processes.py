"""CPU kernels in a forked process, and after damage to numba's cache."""

import importlib.util
import os
import sys

import pytest

from tests.helpers import python

FORKS = """
import os, signal, sys
import torch
from tests.helpers import SPARSE, decode, filled, random_qkv, same_bits

def answer():
    return decode(filled(qkv, 2000, **SPARSE), qkv)

def in_a_child(generations):
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    signal.alarm(60)
    if torch.get_num_threads() == 1 and threads == 1:
        torch.set_num_threads(2)  # the parent started none, so the child may
    right = same_bits(answer(), expected)
    os._exit(not right or (generations > 1 and in_a_child(generations - 1)))

qkv = random_qkv(2002)
for threads in (1, 2):
    torch.set_num_threads(threads)
    expected = answer()
    assert in_a_child(threads) == 0
    assert same_bits(answer(), expected) and torch.get_num_threads() == threads
"""

KERNEL = """
from kvstream_torch.kernels.cpu.compile import kernel

@kernel
def double(x):
    return 2 * x
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_process_forked_after_a_first_use_gives_the_same_answer():
    result = python("-c", FORKS)
    assert result.returncode == 0, result.stderr[-2000:]


def flipped(content):
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize(
    "damage",
    [lambda content: b"", lambda content: content[:40], lambda content: bytes(4), flipped],
    ids=["empty", "truncated", "zeros", "flipped"],
)
def test_a_damaged_cache_file_is_replaced(suffix, damage, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("numba.config.CACHE_DIR", "")
    monkeypatch.setattr("numba.config.CACHE_LOCATOR_CLASSES", "", raising=False)
    (source := tmp_path / "doubling.py").write_text(KERNEL)

    def comes_from_disk():
        spec = importlib.util.spec_from_file_location("doubling", source)
        monkeypatch.setitem(
            sys.modules, "doubling", module := importlib.util.module_from_spec(spec)
        )
        spec.loader.exec_module(module)
        assert module.double(21) == 42
        return bool(module.double.stats.cache_hits)

    assert not comes_from_disk()
    (path,) = tmp_path.rglob(f"*.{suffix}")
    path.write_bytes(damage(path.read_bytes()))
    assert not comes_from_disk()
    assert "is damaged" in capsys.readouterr().err
    assert comes_from_disk()
