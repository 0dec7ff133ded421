"""Kernels compile in one announced step, and none afterwards."""

import shutil
import socket
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import triton
from triton.backends.nvidia.driver import CudaDriver

from kvstream_torch import KVStream
from kvstream_torch._base.options import Options
from kvstream_torch._cli import compiling, serve
from kvstream_torch._cli.models import Checkpoint
from kvstream_torch._run.sampling import Sampler
from kvstream_torch._stream.backends import choose_backend
from kvstream_torch._stream.warm_up import AttentionShape, warm_up
from kvstream_torch.kernels import notice
from kvstream_torch.kernels.cpu import compile as cpu
from kvstream_torch.kernels.triton import launch
from tests.cli.running import json_of
from tests.cli.serving import serving
from tests.helpers import needs_interpreter, random_qkv
from tests.hf.models import build
from tests.hf.tokenizer import byte_tokenizer

CPU, SHAPE = torch.device("cpu"), AttentionShape(kv_heads=2, query_heads=4, head_dim=32)
LONGEST = 40_000
SETTINGS = [{"budget": 256}, {"budget": 4096}, {"budget": None}]
SETTINGS += [{"budget": 2048, "evict": "forecast"}]
SETTINGS += [{"budget": 256, "prefill": "dense", "format": "q4"}]


@pytest.fixture
def binaries(monkeypatch):
    """Lists the kernel of each binary that Triton is asked for. None is built, and none runs."""
    asked, built = [], {}

    def compile_one(entry, values, options):
        asked.append(entry.name)
        return SimpleNamespace(function=1, packed_metadata=None, run=lambda *args: None)

    def launcher(entry, grid):
        monkeypatch.setattr(entry, "_binaries", built.setdefault(entry, {}))
        return lambda *args, **options: entry._launch(grid, *args, **options)

    monkeypatch.setattr("kvstream_torch._stream.warm_up._compiles", lambda *job: True)
    monkeypatch.setattr(triton.runtime, "driver", Mock())
    monkeypatch.setattr(launch.Entry, "_compile", compile_one)
    monkeypatch.setattr(launch.Entry, "__getitem__", launcher)
    return asked


def varied_jobs(options, longest):
    """Lengths, batches and strides that Triton would specialise on: 1, multiples of 16, others."""
    for batch, past in ((1, 0), (3, 1), (16, 333), (1, 2 * 2048), (2, longest - 600)):
        stream = KVStream(2, 32, **options)
        stream.append(*torch.zeros(2, batch, 2, past, 32))
        for tokens in (300, 129, 1, 64, 17, 16, 5, 1):
            stream._prompt_length = 2 * longest if tokens == 300 else None  # far from its ending
            q, k, v = random_qkv(tokens + 1, batch)
            stream(q[:, :, 1:], k[:, :, 1:], v[:, :, :-1])
        stream(*random_qkv(1, batch), mask=torch.arange(batch)[:, None] < 1)
        stream.truncate(stream.length - 100)
        stream.reorder([0] * 2)
        stream(*random_qkv(1, 2))
    scoring = KVStream(2, 32, **options | {"prefill": "stepwise"})
    scoring.append(*torch.zeros(2, 1, 2, longest - 400, 32))
    scoring(*random_qkv(35))


@needs_interpreter
@pytest.mark.parametrize("options", SETTINGS, ids=str)
def test_no_length_or_batch_needs_another_triton_binary(options, binaries):
    options = options | {"backend": "triton"}
    warm_up(Options.parse(**options), SHAPE, torch.float32, CPU, LONGEST)
    assert {"_seal", "_attend", "_resolve"} <= {*binaries}
    binaries.clear()
    varied_jobs(options, LONGEST)
    assert binaries == []


def cpu_kernels_of(work):
    """Each has one signature, so a kernel that has run never compiles again."""
    ran = set()

    def watch(frame, event, argument):
        if frame.f_code.co_name == "launch" and frame.f_code.co_filename == cpu.__file__:
            ran.add(frame.f_locals["compiled"].__name__)

    sys.setprofile(watch)
    try:
        work()
    finally:
        sys.setprofile(None)
    return ran


@pytest.mark.parametrize("options", SETTINGS, ids=str)
def test_no_length_or_batch_needs_another_cpu_kernel(options):
    parsed = Options.parse(**options)
    warmed = cpu_kernels_of(lambda: warm_up(parsed, SHAPE, torch.float32, CPU, LONGEST))
    assert {"_seal", "_attend"} <= cpu_kernels_of(lambda: varied_jobs(options, LONGEST)) <= warmed


def test_a_dense_prefill_is_warmed_for_a_past_too_long_to_expand():
    shape, options = AttentionShape(16, 16, 128), Options.parse(budget=None, resident=256)
    short, long = (
        cpu_kernels_of(lambda n=n: warm_up(options, shape, torch.float32, CPU, n))
        for n in (1000, 2**20)
    )
    assert "_attend_tiles" in long - short


@pytest.fixture
def late_binaries(binaries, monkeypatch):
    """Those that a command asks for after its warm-up."""
    own = Checkpoint.warm_up

    def warm_up_and_forget(*args):
        own(*args)
        assert "_attend" in binaries
        binaries.clear()

    monkeypatch.setattr(Checkpoint, "warm_up", warm_up_and_forget)
    choose = Sampler.choose

    def choose_a_letter(sampler, scores, draft=()):
        """No kernel runs, so the logits are whatever was in memory."""
        return choose(sampler, torch.zeros_like(scores).index_fill(-1, torch.tensor(65), 99), draft)

    monkeypatch.setattr(Sampler, "choose", choose_a_letter)
    return binaries


@needs_interpreter
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss", "gemma4_text", "qwen4_text"])
def test_generate_compiles_nothing_once_it_reads(family, late_binaries, document, tmp_path):
    changes = {"vocab_size_per_layer_input": 257} if family == "gemma4_text" else {}
    build(family, attention="eager", vocab_size=257, **changes).save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    flags = ("--kv-backend", "triton", "--kv-budget", 256, "--dtype", "fp16", "--device", "cpu")
    command = ("generate", "--model", tmp_path, "--prompt-file", document, "--max-new-tokens", 3)
    json_of(*command, *flags)
    assert late_binaries == []


@needs_interpreter
def test_serve_compiles_all_before_it_listens(late_binaries, folder, monkeypatch):
    bind, warm, seen = serve._bind, Checkpoint.warm_up, {}

    def warm_up_unheard(*args):
        seen["listening"] = seen["socket"].getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
        warm(*args)

    monkeypatch.setattr(serve, "_bind", lambda *place: seen.setdefault("socket", bind(*place)))
    monkeypatch.setattr(Checkpoint, "warm_up", warm_up_unheard)
    with serving(folder, "--kv-backend", "triton", "--kv-budget", 256) as served:
        for prompt in ("a", "b" * 1500, "b" * 1510):
            served.complete(prompt, max_tokens=3)
    assert late_binaries == [] and not seen["listening"]


def first(x):
    return x + 1


def second(x):
    return x + 2


@pytest.fixture
def cold_kernels(monkeypatch):
    monkeypatch.setattr(cpu, "cache_on_disk", lambda dispatcher: None)
    return cpu.kernel(first), cpu.kernel(second)


def test_the_library_announces_each_kernel(cold_kernels, capsys):
    for kernel in cold_kernels:
        assert kernel(1) == kernel(1)
        assert capsys.readouterr().err.count(f"compiling the CPU kernel {kernel.__name__};") == 1


def test_a_command_shows_one_bar_and_only_when_something_compiles(
    cold_kernels, monkeypatch, capsys
):
    monkeypatch.setattr(compiling, "warm_up", lambda *job: [run(1) for run in cold_kernels])
    job = [Options()], [SHAPE], torch.float32, CPU, 100
    compiling.compile_kernels(*job)
    said = capsys.readouterr().err
    assert all(part in said for part in ("0/2", "first]", "1/2", "second]", "100%"))
    assert said.count("\n") == 2 and not notice._watchers
    compiling.compile_kernels(*job)
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("compiler", "words"), [(None, "found none"), ("absent-cc", "absent-cc"), ("false", "failed")]
)
def test_without_a_c_compiler_the_error_says_so(compiler, words, tmp_path, monkeypatch):
    """Triton's own driver is built, as on a first run with a GPU."""

    class Drivers:
        active = property(lambda self: CudaDriver())

    monkeypatch.setattr(triton.runtime, "driver", Drivers())
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.delenv("CC", raising=False)
    if compiler:
        monkeypatch.setenv("CC", shutil.which(compiler) or compiler)
    for name in ("PATH", "TRITON_CACHE_DIR", "TRITON_LIBCUDA_PATH"):
        monkeypatch.setenv(name, str(tmp_path))
    with pytest.raises(ValueError, match=f"needs a C compiler.*{words}.*apt install gcc"):
        choose_backend("auto", torch.device("cuda"))
