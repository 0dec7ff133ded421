"""Ctrl-C or a failed allocation at any line leaves a stream either as it was, or finished."""

import copy
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

import kvstream_torch
from kvstream_torch import KVStream
from kvstream_torch._stream.commit import attempt
from tests.helpers import SPARSE, part, random_qkv, same_bits

PACKAGE = Path(kvstream_torch.__file__).parent
WATCHED = tuple(str(PACKAGE / name) for name in ("_stream/", "_saving/layers.py"))
QKV = random_qkv(600, batch=2, heads=1, dim=16)
REAL = torch.arange(600) >= torch.tensor([[0], [64]])
LENGTH = 463  # both rows are one cell short of a seal


def run_failing(operation, error=None, at=None):
    """Raises `error` before the line that runs as number `at`. Returns the lines that ran."""
    lines = []

    def on_line(frame, event, argument):
        if event == "line":
            if len(lines) == at:
                raise error
            lines.append((frame.f_code, frame.f_lineno))
        return on_line

    earlier = sys.gettrace()
    sys.settrace(
        lambda frame, *_: on_line if frame.f_code.co_filename.startswith(WATCHED) else None
    )
    try:
        operation()
    finally:
        sys.settrace(earlier)
    return lines


def failures(operation):
    """For each line, Ctrl-C when it first runs and a failed allocation when it last does."""
    lines = list(enumerate(run_failing(operation)))
    first, last = ({line: at for at, line in order} for order in (reversed(lines), lines))
    assert len(first) > 3
    return [
        *((KeyboardInterrupt, at) for at in first.values()),
        *((MemoryError, at) for at in last.values()),
    ]


def warm(**options):
    stream = KVStream(1, 16, evict="forecast", **SPARSE | options)
    stream.append(*part(QKV, 0, LENGTH - 1)[1:], REAL[:, : LENGTH - 1])
    stream(*part(QKV, LENGTH - 1, LENGTH))
    return stream


def answer(stream):
    """Uses the window, the table, the pool, the last selection and a spare group."""
    stream._check()
    rows = [0, 1, 0][: stream._batch or 1]
    return stream(*(tensor[rows] for tensor in part(QKV, 590, 592)))


def attend(tokens):
    return lambda stream: stream(*part(QKV, LENGTH, LENGTH + tokens))


def hooked_step(stream):
    stream._select_hooks[0] = lambda selected: None
    attend(1)(stream)


OPERATIONS = {
    "step": (hooked_step, {}),
    "prefill": (attend(60), {"prefill": "sparse"}),
    "stepwise": (attend(17), {"prefill": "stepwise"}),
    "append": (lambda stream: stream.append(*part(QKV, 0, 300)[1:], REAL[:, :300]), {}),
    "reserve": (lambda stream: stream.reserve(1000), {}),
    "truncate": (lambda stream: stream.truncate(200), {}),
    "reorder": (lambda stream: stream.reorder([1, 1]), {}),
    "widen the batch": (lambda stream: stream.reorder([1, 0, 1]), {}),
    "hold": (lambda stream: stream._hold(stream._snapshots()[::-1]), {}),
    "reset": (KVStream.reset, {}),
    "copy": (copy.deepcopy, {}),
}


@pytest.mark.parametrize("name", OPERATIONS)
@torch.inference_mode()
def test_a_failure_at_each_line(name):
    operation, options = OPERATIONS[name]
    original = warm(**options)

    def fresh():
        stream = copy.deepcopy(original)  # so a wrong count or a stray write harms the original
        stream.reserve(512)
        return stream

    old, finished = answer(fresh()), fresh()
    operation(finished)
    new, undone = answer(finished), 0
    planned = failures(partial(operation, fresh()))
    for error, at in planned:
        stream = fresh()
        with pytest.raises(error):
            run_failing(partial(operation, stream), error, at)
        result = answer(stream)
        assert same_bits(result, old) or same_bits(result, new), (error, at)
        undone += same_bits(result, old)
    assert undone
    assert same_bits(answer(original), old)


@torch.inference_mode()
def test_a_failure_at_each_line_of_loading_harms_neither_the_file_nor_a_later_load(tmp_path):
    stream = warm()
    stream.reorder([0, 0])
    stream.save(tmp_path / "stream")
    load = partial(KVStream.load, tmp_path / "stream")
    for error, at in failures(load):
        with pytest.raises(error):
            run_failing(load, error, at)
    assert same_bits(answer(load()), answer(stream))


def test_a_second_interrupt_does_not_stop_the_undoing():
    interrupts, done = [KeyboardInterrupt] * 3, []

    def interrupt():
        if interrupts:
            raise interrupts.pop()

    def fail():
        raise MemoryError

    with pytest.raises(KeyboardInterrupt):
        attempt(fail, interrupt, lambda: done.append(True))
    assert done and not interrupts


def test_a_hook_may_read_its_stream_but_not_change_it():
    stream, seen = warm(), []

    def meddle(selected):
        seen.append(stream.stats())
        stream.truncate(0)

    with stream.register_select_hook(meddle), pytest.raises(RuntimeError, match="middle"):
        attend(1)(stream)
    assert seen
    assert same_bits(answer(stream), answer(warm()))
