"""Ahead-of-time compilation, which needs no GPU."""

import json

import pytest

from kvstream_torch.kernels.backend import Kernels
from kvstream_torch.kernels.layout import FORMATS
from tests.helpers import output_of

# Groups start first, so one worker does this while the other compiles the CPU kernels for both.
pytestmark = pytest.mark.xdist_group("compile")
EVERY_KERNEL = {*Kernels.__annotations__, "merge", "stage", "attend_pages"}
TUNED = ("sm_80", "sm_90")
RARER = ("sm_61", "sm_80", "sm_120", "gfx942", "gfx1100")
SHARED_BYTES = 99 * 1024  # what a block may have on the smaller cards of sm_80's family


def report_of(target, *cases):
    """The simulated GPU refuses a kernel that takes more shared memory than the target has."""
    command = "-m", "tests.programs.compile_kernels", target, *cases
    return json.loads(output_of(*command, env={"TRITON_INTERPRET": None}, timeout=None))


def compiled(target, *cases):
    """Each kernel's facts by case, once they have met what is asked of every kernel."""
    tuned, report = target in TUNED, report_of(target, *cases)
    for case, kernels in report.items():
        for name, facts in kernels.items():
            assert facts["shared"] <= SHARED_BYTES, (case, name)
            assert facts["binaries"] == 1, (case, name)
            assert not tuned or not facts["spilled"], (case, name)
        for name in {"fetch", "attend"} & kernels.keys() if tuned else ():
            assert kernels[name]["wide_loads"], (case, name)
            assert case.endswith("indices") or not kernels[name]["byte_loads"], (case, name)
    return report


@pytest.mark.parametrize(
    "target", ["sm_89", "sm_90", *(pytest.param(t, marks=pytest.mark.slow) for t in RARER)]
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


@pytest.mark.slow
@pytest.mark.parametrize("target", TUNED)
def test_other_formats_and_many_heads_compile_as_well(target):
    report = compiled(target, "q4", "fp8", "many-heads", "wide-indices")
    assert len(report) == 4 and all("attend" in kernels for kernels in report.values())


@pytest.mark.slow
def test_a_latent_compiles_within_shared_memory_and_without_spills():
    report = report_of("sm_90", "latent+", "latent-indices")
    assert report["latent+"].keys() >= {"scan_latent", "attend", "attend_pages", "score_pages"}
    for case, kernels in report.items():
        for name, facts in kernels.items():
            assert facts["shared"] <= SHARED_BYTES, (case, name)
            assert not facts["spilled"], (case, name)


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
def test_every_combination_of_options_compiles(format):
    """The interpreter accepts code that the compiler refuses."""
    (kernels,) = report_of("sm_89", f"every-{format}").values()
    assert kernels.keys() >= EVERY_KERNEL
