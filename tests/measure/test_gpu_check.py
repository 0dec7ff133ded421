"""Every part of `make gpu-check`, rehearsed on the CPU."""

import io
import re

import pytest

from benchmarks import gpu_check
from tests.helpers import ROOT, output_of


def test_every_part_runs_with_only_the_core_packages():
    bare = {"HF_HUB_OFFLINE": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    printed = output_of("-m", "tests.programs.rehearse_gpu_check", env=bare)
    for expected in (
        "\nPASS\n",
        "first token s",
        "peak RAM MiB",
        "Skipped offloaded",
        "1024 tokens",
        "engine, 2 at once",
    ):
        assert expected in printed
    for cache in ("dynamic", r"static\+compiled", "dense"):
        assert re.search(rf"^{cache} +\d", printed, re.MULTILINE)
    marked = re.compile(r"mark\.gpu|\bTRITON\b|[^_]BACKENDS\b")
    for path in (ROOT / "tests").rglob("test_*.py"):
        if path.name != "test_gpu_check.py" and marked.search(path.read_text("utf-8")):
            assert f"<Module {path.name}>" in printed


def test_a_part_logs_as_it_goes_and_ends_on_time(tmp_path, monkeypatch):
    (tmp_path / "stuck.py").write_text("import time; print('so far'); time.sleep(600)")
    monkeypatch.setattr(gpu_check, "ROOT", tmp_path)
    log = io.StringIO()
    assert gpu_check.run_part(["stuck", "this"], log, seconds=2) == "out of time"
    assert log.getvalue() == "$ python -m stuck\nso far\n"


@pytest.mark.parametrize(
    ("failing", "logs"),
    [
        (None, ["job", "layer", "parity"]),
        ("job", ["job", "layer", "parity"]),
        ("parity", ["parity"]),
    ],
)
def test_only_a_failure_of_parity_stops_the_rest(tmp_path, monkeypatch, failing, logs):
    parts = {name: ["absent" if name == failing else "this"] for name in ("parity", "job", "layer")}
    monkeypatch.setattr(gpu_check, "PARTS", parts)
    monkeypatch.setattr(gpu_check, "has_gpu", lambda: True)
    assert gpu_check.main(["--out", str(tmp_path / "new")]) == bool(failing)
    assert sorted(path.stem for path in (tmp_path / "new").iterdir()) == logs
    assert "parity: " in (tmp_path / "new" / "parity.log").read_text()
