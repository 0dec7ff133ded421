import shutil
import zipfile

import pytest

from tests.helpers import ROOT, output_of, python


def resolve(constraints, platform, version):
    """Resolves `make`'s install for another machine, from the index alone. The CPU wheel of torch
    that may be installed here asks for no Triton, whereas PyPI's asks for one exact release."""
    pytest.importorskip("uv")
    target = ("--python-platform", platform, "--python-version", version)
    command = ("-m", "uv", "pip", "compile", "setup.py", "--extra", "dev", "--no-config", *target)
    return python(*command, "--constraint", constraints, env={"UV_FIND_LINKS": None})


@pytest.mark.hub
@pytest.mark.parametrize(
    ("platform", "version"),
    [("x86_64-manylinux_2_28", "3.11"), ("aarch64-manylinux_2_28", "3.12")],
)
def test_the_constraints_resolve_against_pypi(platform, version):
    result = resolve("constraints.txt", platform, version)
    assert result.returncode == 0, result.stderr
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    assert {line.split()[0] for line in lines if not line.startswith("#")} <= {
        *result.stdout.split()
    }


@pytest.mark.hub
def test_a_triton_that_torch_does_not_accept_fails_to_resolve(tmp_path):
    (constraints := tmp_path / "constraints.txt").write_text("torch==2.13.0\ntriton==3.9.0\n")
    result = resolve(constraints, "x86_64-manylinux_2_28", "3.11")
    assert result.returncode and "No solution" in result.stderr


def test_a_wheel_runs_from_any_folder_and_shadows_no_other_package(tmp_path):
    pytest.importorskip("setuptools", minversion="70.1")
    source, site = tmp_path / "source", tmp_path / "site"
    ignored = shutil.ignore_patterns(".*", "__pycache__", "build", "*.egg-info")
    shutil.copytree(ROOT, source, symlinks=True, ignore=ignored)
    output_of("-c", "from setuptools import build_meta; build_meta.build_wheel('.')", cwd=source)
    with zipfile.ZipFile(next(source.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == [
        "kvstream_torch"
    ]

    def modules(folder):
        return {path.relative_to(folder) for path in folder.rglob("*.py")}

    assert modules(site / "kvstream_torch" / "kernels") == modules(ROOT / "kernels")
    assert modules(site / "kvstream_torch") >= modules(ROOT / "kvstream_torch")
    flags = ("--kv-backend", "reference", "--kv", "q4", "--context", 512, "--calls", 2)
    command = ("-m", "kvstream_torch", "parity", *flags)
    assert "PASS" in output_of(*command, cwd=tmp_path, env={"PYTHONPATH": str(site)})
