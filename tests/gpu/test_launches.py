"""What a step and a chunk ask of the host."""

import shutil

import pytest
import torch

from tests.gpu.models import SPARSE
from tests.helpers import decode, filled, part, python, random_qkv, same_bits
from tests.simulated_gpu import card


def test_a_step_is_a_few_launches_and_nothing_else():
    qkv = random_qkv(660, backend="triton")
    stream = filled(qkv, 652, **SPARSE)
    stream.reserve(1000)
    stream(*part(qkv, 652, 653))
    for position in range(653, 660):  # past a seal
        with card.counting() as counts:
            stream(*part(qkv, position, position + 1))
        assert counts.launches == 8 and not (counts.waits or counts.operators)


def test_a_chunk_never_waits_and_its_launches_do_not_follow_its_tiles():
    card.runs_kernels, seen = False, []
    for tokens in (256, 1024):
        qkv = random_qkv(5000 + tokens, backend="triton")
        stream = filled(qkv, 5000, **SPARSE)
        stream.reserve(8000)
        stream._prompt_length = 100_000  # a prompt's ending takes more
        with card.counting() as counts:
            stream(*part(qkv, 5000))
        seen.append(counts)
    short, long = seen
    assert short.waits == long.waits == 0
    del short.kernels["_locate"], long.kernels["_locate"]  # for the new pages' RAM
    assert short.kernels["_attend_pages"] and short.kernels == long.kernels
    assert long.operators < 1.25 * short.operators


@pytest.mark.gpu
def test_a_graph_replays_steps_across_a_seal():
    qkv = random_qkv(660, backend="triton")
    eager, graphed = (filled(qkv, 650, **SPARSE) for _ in range(2))
    expected = decode(eager, qkv)
    graphed.reserve(660)
    inputs = [tensor.clone() for tensor in part(qkv, 650, 651)]
    outputs, graph = [graphed(*inputs)], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = graphed(*inputs)
    for position in range(651, 660):
        for buffer, new in zip(inputs, part(qkv, position, position + 1), strict=True):
            buffer.copy_(new)
        graph.replay()
        outputs.append(out.clone())
    assert same_bits(torch.cat(outputs, 2), expected)
    assert graphed.length == 660


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_what_reaches_the_driver(tmp_path):
    env = {"TRITON_INTERPRET": None, "TRITON_CACHE_DIR": str(tmp_path)}
    cold, warm = (python("-m", "tests.programs.launch_kernel", env=env) for _ in range(2))
    assert cold.returncode == warm.returncode == 0, cold.stderr + warm.stderr
    assert cold.stderr.count("compiling the GPU kernel scale") == 4
    assert "compiling" not in warm.stderr
