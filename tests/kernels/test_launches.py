"""What a decode step asks of the host."""

import shutil

import pytest
import torch
from torch.overrides import TorchFunctionMode

from kvstream_torch.kernels.triton.launch import Entry
from tests.helpers import decode, filled, needs_gpu, part, python, random_qkv, same_bits

pytestmark = pytest.mark.gpu

# Anything else would launch a kernel, or wait for one.
HARMLESS = {
    "__get__",
    "__len__",
    "dim",
    "is_neg",
    "numel",
    "stride",
    "detach",
    "new_empty",
    "transpose",
}


class Calls(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.names.add(function.__name__)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("evict", ["clock", "lrfu", "forecast"])
def test_a_step_is_fixed_launches_and_no_synchronisation(evict, monkeypatch):
    qkv = random_qkv(340, heads=1, backend="triton")
    stream = filled(qkv, 330, backend="triton", budget=256, evict=evict)
    stream.reserve(1000)
    inputs = [tensor.clone() for tensor in part(qkv, 330, 331)]
    stream(*inputs)
    launches = []

    def record(kernel, grid):
        return lambda *args, **options: launches.append((kernel.name, grid, args, options))

    monkeypatch.setattr(Entry, "__getitem__", record)
    steps = []
    for _ in range(100):  # past a seal
        with Calls() as calls:
            out = stream(*inputs)
        assert calls.names <= HARMLESS
        names = {out.data_ptr(): "out"}
        steps.append(
            [
                (
                    name,
                    grid,
                    options,
                    [
                        names.get(x.data_ptr(), x.data_ptr()) if torch.is_tensor(x) else x
                        for x in args
                    ],
                )
                for name, grid, args, options in launches
            ]
        )
        launches.clear()
    order = "_advance _append _scan _grade _gather _select _resolve _fetch _attend _merge"
    assert " ".join(launch[0] for launch in steps[0]) == order
    assert all(step == steps[0] for step in steps)


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_what_reaches_the_driver(tmp_path):
    env = {"TRITON_INTERPRET": None, "TRITON_CACHE_DIR": str(tmp_path)}
    cold, warm = (python("-m", "tests.programs.launch_kernel", env=env) for _ in range(2))
    assert cold.returncode == warm.returncode == 0, cold.stderr + warm.stderr
    assert cold.stderr.count("compiling the GPU kernel scale") == 4
    assert "compiling" not in warm.stderr


@needs_gpu
def test_a_step_does_not_wait_for_the_gpu():
    qkv = random_qkv(700, backend="triton")
    stream = filled(qkv, 600, budget=256)
    stream.reserve(700)
    stream(*part(qkv, 600, 601))
    torch.cuda.set_sync_debug_mode("error")
    try:
        out = decode(stream, qkv)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert out.isfinite().all()


@needs_gpu
def test_a_cuda_graph_replays_steps_across_seals():
    qkv = random_qkv(750, backend="triton")
    eager, graphed = (filled(qkv, 600, budget=256, resident=256) for _ in range(2))
    expected = decode(eager, qkv)
    graphed.reserve(750)
    inputs = [tensor.clone() for tensor in part(qkv, 600, 601)]
    outputs, graph = [graphed(*inputs)], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = graphed(*inputs)
    for position in range(601, 750):
        for buffer, new in zip(inputs, part(qkv, position, position + 1), strict=True):
            buffer.copy_(new)
        graph.replay()
        outputs.append(out.clone())
    assert same_bits(torch.cat(outputs, 2), expected)
    assert graphed.length == 750
