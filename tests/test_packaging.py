import shutil
import zipfile

import pytest

from tests.helpers import ROOT, output_of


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
