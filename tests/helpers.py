import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from kvstream_torch import KVStream

ROOT = Path(__file__).resolve().parents[1]
GPU = torch.cuda.is_available()
TRITON = pytest.param("triton", marks=pytest.mark.gpu)
BACKENDS = ["cpu", "reference", TRITON]
# For long runs: the interpreter is too slow for them, and a GPU is not.
FAST_BACKENDS = ["cpu", TRITON] if GPU else ["cpu"]
SPARSE = {"budget": 256, "resident": 256}  # selects and evicts from about 350 tokens on

needs_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")
needs_interpreter = pytest.mark.skipif(GPU, reason="needs Triton's interpreter")


def device_of(backend):
    return torch.device("cuda" if backend == "triton" and GPU else "cpu")


def random_qkv(tokens, batch=1, heads=2, members=2, dim=32, dtype=torch.float32, backend="cpu"):
    return tuple(
        torch.randn(batch, count, tokens, dim).to(device_of(backend), dtype)
        for count in (heads * members, heads, heads)
    )


def part(tensors, start, end=None):
    return tuple(tensor[:, :, start:end] for tensor in tensors)


def filled(qkv, tokens, **options):
    _, k, v = part(qkv, 0, tokens)
    stream = KVStream(k.shape[1], k.shape[3], **options)
    stream.append(k, v)
    return stream


def decode(stream, qkv, steps=1, **kwargs):
    """Feeds the rest of qkv, in calls of the given size or sizes."""
    sizes = [steps] * (qkv[0].shape[2] - stream.length) if isinstance(steps, int) else steps
    outputs = []
    for size in sizes:
        if stream.length < qkv[0].shape[2]:
            outputs.append(stream(*part(qkv, stream.length, stream.length + size), **kwargs))
    return torch.cat(outputs, 2)


def dense_attention(q, k, v, visible=None, softcap=None, sinks=None, times=None):
    """In float64. The queries are the last positions, and a cell counts so many `times`."""
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    logits = q.double() @ k.mT / q.shape[3] ** 0.5
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    if times is not None:
        logits = logits + times.log()
    if visible is None:
        visible = q.new_ones(logits.shape[-2:], dtype=torch.bool).tril(k.shape[2] - q.shape[2])
    logits = logits.masked_fill(~visible, -torch.inf)
    if sinks is not None:
        logits = torch.cat([logits, sinks.view(-1, 1, 1).expand(*q.shape[:3], 1)], -1)
    return logits.softmax(-1)[..., : k.shape[2]].nan_to_num(0) @ v


def relative_error(actual, expected):
    actual, expected = actual.cpu().double(), expected.cpu().double()
    return float((actual - expected).norm() / expected.norm())


def same_bits(a, b):
    return a.shape == b.shape and torch.equal(*(x.contiguous().view(torch.uint8) for x in (a, b)))


def python(*args, env=None, **kwargs):
    """Runs Python on the checkout. In `env`, None removes a variable."""
    merged = os.environ | {"PYTHONPATH": str(ROOT)} | (env or {})
    return subprocess.run(
        [sys.executable, *map(str, args)],
        env={name: value for name, value in merged.items() if value is not None},
        **{"capture_output": True, "text": True, "timeout": 800, "cwd": ROOT} | kwargs,
    )


def output_of(*args, **kwargs):
    result = python(*args, **kwargs)
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout


def data_file(name):
    """Data that is not ours to ship, from KVSTREAM_DATA or from beside the checkout."""
    path = Path(os.environ.get("KVSTREAM_DATA", ROOT.parent / "shared" / "data")) / name
    if not path.exists():
        pytest.skip(f"{name} is absent")
    return path
