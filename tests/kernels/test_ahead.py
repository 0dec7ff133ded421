"""Kernels that are compiled ahead, by several processes."""

import json
import os
import subprocess
import sys

import pytest

KERNELS = """
from kvstream_torch.kernels.cpu.compile import inline, step_kernel

@inline
def times(x, factor):
    return x * factor

@step_kernel
def doubled(x):
    return times(x, 2)

@step_kernel
def tripled(x):
    return times(x, 3)
"""
JOB = """
import json, sys, time
from kvstream_torch.kernels.cpu import ahead, compile, linking
from two_kernels import doubled, tripled

case, claim = sys.argv[1], ahead._claim

def claim_late(folder, place):
    while case == "shared" and not (folder / "1").exists():
        time.sleep(0.05)
    return claim(folder, place) and not (case == "lost" and place == 1)

ahead._claim = claim_late
if case == "lost":
    sys.executable = "false"
    linking._NEWEST_TRIED = (0, 1)
with ahead.compiling_only(2):
    rehearsed = [doubled(5), tripled(5)]
loaded = [len(each.stats.cache_hits) for each in compile.ENTRIES.values()]
print(json.dumps([rehearsed, loaded, doubled(5), tripled(5)]))
"""


@pytest.mark.parametrize(("case", "loaded"), [("shared", [0, 1]), ("lost", [0, 0])])
def test_another_process_takes_a_share_and_its_failure_costs_only_time(case, loaded, tmp_path):
    (tmp_path / "two_kernels.py").write_text(KERNELS)
    (tmp_path / "job.py").write_text(JOB)
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    command = [sys.executable, tmp_path / "job.py", case]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [[None, None], loaded, 10, 15]
    assert ("would compile in less time" in done.stderr) == (case == "lost")
