"""Runs the tests in tests/gpu, and those marked `simulated`, on the simulated GPUs.

pytest collects them as usual. It then hands each to one other pytest, which has the simulator
installed, and shows that one's reports as its own. A test that is also marked `gpu` takes a real
GPU where there is one.
"""

import gc
import os
import subprocess
import sys
import tempfile
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path

import pytest
import torch
from _pytest.runner import runtestprotocol

from .state import card, selected

_FOLDER = Path(__file__).parents[1] / "gpu"
_CHANNEL = "SIMULATED_GPU_CHANNEL"  # the descriptor on which the other pytest takes its orders
_PROCESS = pytest.StashKey()


class SimulatingProcess:
    def __init__(self, config, paths):
        self.connection, theirs = Pipe()
        self.log = tempfile.TemporaryFile("w+")  # noqa: SIM115 (it lives as long as the process)
        command = [sys.executable, "-m", "tests.simulated_gpu", "-m", "pytest", *paths]
        command += ["-p", "no:cacheprovider", "-p", "no:xdist", f"--tb={config.option.tbstyle}"]
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
        self.process = subprocess.Popen(
            command,
            cwd=config.rootpath,
            env=inherited | {_CHANNEL: str(theirs.fileno())},
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=self.log,
            stderr=subprocess.STDOUT,
        )
        theirs.close()

    def run(self, item, following):
        """The test's serialised reports, or None if the process has died."""
        try:
            self.connection.send((_name(item), following and _name(following)))
            return self.connection.recv()
        except (EOFError, ConnectionError):
            return None

    def close(self):
        """Returns the end of what it printed."""
        self.connection.close()
        try:
            self.process.wait(30)
        except subprocess.TimeoutExpired:
            self.process.kill()
        with self.log:
            self.log.seek(0)
            return self.log.read()[-6000:]


def _name(item):
    """The same in both processes, which a node's id is not under xdist."""
    return str(item.path), item.getmodpath()


def _is_handed_over(item):
    if item is None or card.installed or not item.get_closest_marker("simulated"):
        return False
    return not (item.get_closest_marker("gpu") and torch.cuda.is_available())


def pytest_itemcollected(item):
    if item.path.is_relative_to(_FOLDER):
        item.add_marker("simulated")
    if _is_handed_over(item) and not item.get_closest_marker("xdist_group"):
        item.add_marker(pytest.mark.xdist_group("simulated"))  # one worker starts the process


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item, nextitem):
    if not _is_handed_over(item):
        return None
    config, hook = item.config, item.ihook
    if _PROCESS not in config.stash:
        paths = {str(each.path): None for each in item.session.items if _is_handed_over(each)}
        config.stash[_PROCESS] = SimulatingProcess(config, paths)
    hook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    sent = config.stash[_PROCESS].run(item, nextitem if _is_handed_over(nextitem) else None)
    if sent is None:
        text = f"the simulated GPU's process ended:\n{config.stash[_PROCESS].close()}"
        del config.stash[_PROCESS]
        reports = [pytest.TestReport(item.nodeid, item.location, {}, "failed", text, "call")]
    else:
        reports = [hook.pytest_report_from_serializable(config=config, data=each) for each in sent]
    for report in reports:
        report.nodeid = item.nodeid
        hook.pytest_runtest_logreport(report=report)
    item.session._setupstate.teardown_exact(nextitem)  # what the test before kept for this one
    hook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
    return True


def pytest_unconfigure(config):
    if _PROCESS in config.stash:
        config.stash[_PROCESS].close()


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session):
    """In the other pytest: runs each test that is asked for."""
    if (descriptor := os.environ.pop(_CHANNEL, None)) is None:
        return None
    config, items = session.config, {_name(item): item for item in session.items}
    serialised = config.hook.pytest_report_to_serializable
    with Connection(int(descriptor)) as connection:
        while True:
            try:
                name, following = connection.recv()
            except EOFError:
                return True
            reports = runtestprotocol(items[name], log=False, nextitem=items.get(following))
            connection.send([serialised(config=config, report=report) for report in reports])


@pytest.fixture(autouse=True)
def within_cudas_rules():
    """A breach fails its test, even if the error was caught. The card's settings are put back."""
    if not card.installed:
        yield
        return
    settings = {name: getattr(card, name) for name in card.SETTINGS}
    gc.collect()  # so that earlier tests' memory is free
    yield
    vars(card).update(settings)
    selected.gpu, selected.streams = 0, {}
    breaches, card.breaches = card.breaches, []
    assert not breaches
