"""Ahead-of-time compilation, which needs no GPU."""

import json

import pytest

from kvstream_torch.kernels.backend import Kernels
from kvstream_torch.kernels.triton.group_logits import WARPS
from tests.helpers import output_of

# Groups start first, so one worker does this while the other compiles the CPU kernels for both.
pytestmark = pytest.mark.xdist_group("compile")
EVERY_KERNEL = {
    *Kernels.__annotations__,
    "merge",
    "estimate",
    "score_pages",
    "stage",
    "attend_pages",
}
TUNED = ("sm_80", "sm_90")
SHARED_BYTES = {"sm_61": 48 * 1024, "gfx942": 64 * 1024, "gfx1100": 64 * 1024}


def compiled(target, *cases):
    """Each kernel's facts by case, once they have met what is asked of every kernel."""
    tuned = target in TUNED
    program = ("-m", "tests.programs.compile_kernels", target, *cases)
    report = json.loads(output_of(*program, env={"TRITON_INTERPRET": None}))
    for case, kernels in report.items():
        for name, facts in kernels.items():
            assert facts["shared"] <= SHARED_BYTES.get(target, 99 * 1024), (case, name)
            assert facts["binaries"] == 1, (case, name)
            assert not tuned or not facts["spilled"], (case, name)
        for name in {"fetch", "attend"} & kernels.keys() if tuned else ():
            assert kernels[name]["wide_loads"], (case, name)
            assert case == "indices" or not kernels[name]["byte_loads"], (case, name)
    return report


@pytest.mark.parametrize(
    "target",
    ["sm_89", "sm_90"]
    + [pytest.param(t, marks=pytest.mark.slow) for t in ("sm_80", "sm_120", *SHARED_BYTES)],
)
def test_every_kernel_compiles(target):
    report = compiled(target, "default+", "indices")
    assert {name for kernels in report.values() for name in kernels} >= EVERY_KERNEL
    if target in TUNED:
        assert report["default+"]["scan"]["tensor_cores"]
        assert report["default+"]["attend"]["tensor_cores"]
    for name in ("attend_pages", "attend_tiles") if target in ("sm_80", "sm_89", "sm_90") else ():
        facts = report["default+"][name]
        assert facts["pipelined"] and facts["tensor_cores"] and not facts["spilled"], name
    if target == "sm_90":
        assert report["default+"]["scan"]["loop"] <= 300 * WARPS.value  # a turn takes WARPS groups


@pytest.mark.slow
@pytest.mark.parametrize("target", TUNED)
def test_other_formats_and_many_heads_compile_as_well(target):
    report = compiled(target, "q4", "fp8", "many-heads")
    assert len(report) == 3 and all("attend" in kernels for kernels in report.values())


@pytest.mark.slow
def test_a_latent_compiles_within_shared_memory_and_without_spills():
    program = ("-m", "tests.programs.compile_kernels", "sm_90", "latent+", "latent-indices")
    report = json.loads(output_of(*program, env={"TRITON_INTERPRET": None}))
    assert report["latent+"].keys() >= {"scan_latent", "attend", "attend_pages", "score_pages"}
    for case, kernels in report.items():
        for name, facts in kernels.items():
            assert facts["shared"] <= 99 * 1024, (case, name)
            assert not facts["spilled"], (case, name)
