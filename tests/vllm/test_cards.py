"""Models of full size pass vLLM's own start-up checks, with no flag for memory."""

import re
import shlex

import pytest
import transformers
from vllm.config import CUDAGraphMode
from vllm.usage.usage_lib import UsageContext

from tests.helpers import ROOT
from tests.memory.models import GEMMA_27B_SIZES

from .cards import DRIVER, GIB, GRAPHS, Card, started
from .engines import import_model

QWEN = "Qwen/Qwen3.5-9B"
VISION = int(0.85 * GIB), int(1.8 * GIB)  # the test builds only its text model
CARDS = {"L4": 22.0, "RTX 4090": 23.5, "A100": 39.5, "H100": 79.2}  # GiB, as CUDA reports them


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    config = transformers.Qwen3_5TextConfig(
        architectures=[import_model("Qwen3_5ForCausalLM")],
        dtype="bfloat16",
        vocab_size=248320,
        hidden_size=4096,
        intermediate_size=12288,
        num_hidden_layers=32,
        num_attention_heads=16,
        num_key_value_heads=4,
        head_dim=256,
        linear_num_key_heads=16,
        linear_num_value_heads=32,
        mamba_ssm_dtype="float32",
        max_position_embeddings=2**18,
    )
    config.save_pretrained(folder := tmp_path_factory.mktemp("qwen"))
    return ["serve", "--engine", "vllm", "--model", str(folder)]


def card_of(name, **more):
    return Card(name, int(CARDS[name] * GIB), **{"vision": VISION} | more)


def chosen(core, card):
    """Our sizes, once it is shown that a full cache and the busiest pass fit beside vLLM's."""
    worker = core.model_executor.driver_worker.worker
    card.take(worker.capacity.device_bytes(worker._sizing.rank) + GRAPHS + card.busiest)
    assert card.size - DRIVER - card.used >= 0.99 * GIB  # vLLM's own margin
    assert core.scheduler.max_num_scheduled_tokens == worker.model_runner.max_num_tokens
    return worker.capacity


@pytest.mark.parametrize(("name", "rows"), [("RTX 4090", 2), ("A100", 8), ("H100", 32)])
def test_the_readmes_command_starts_with_the_whole_context(name, rows, qwen, monkeypatch):
    (command,) = re.findall(f"^kvstream (.*vllm.*{QWEN}.*)", (ROOT / "README.md").read_text(), re.M)
    words = shlex.split(command.replace(QWEN, qwen[-1]), comments=True)
    with started(card := card_of(name), words, monkeypatch) as core:
        config, capacity = core.vllm_config, chosen(core, card)
        assert config.compilation_config.cudagraph_mode == CUDAGraphMode.FULL_AND_PIECEWISE
        assert config.model_config.max_model_len == 2**18 and capacity.rows >= rows
        assert capacity.demand.options.resident == (8192 if name == "RTX 4090" else 32768)
        assert card.used > 0.9 * card.size  # nothing is left idle


def test_the_smallest_card_of_24_gb_starts_with_a_shorter_context(qwen, monkeypatch):
    with started(card := card_of("L4"), qwen, monkeypatch) as core:
        assert chosen(core, card).rows == 1
        assert 2**14 < core.vllm_config.model_config.max_model_len < 2**18


@pytest.mark.parametrize(
    "flags",
    [
        "--dump-kv-select trace.bin",
        """-- --speculative-config '{"method": "ngram", "num_speculative_tokens": 2}'""",
    ],
)
def test_passes_that_cannot_be_captured_whole_keep_piecewise_graphs(
    flags, qwen, monkeypatch, tmp_path
):
    monkeypatch.chdir(tmp_path)
    with started(card_of("A100"), [*qwen, *shlex.split(flags)], monkeypatch) as core:
        assert core.vllm_config.compilation_config.cudagraph_mode == CUDAGraphMode.PIECEWISE


def test_sizes_that_are_given_rule(qwen, monkeypatch):
    flags = ["--parallel", "48", "--prefill-chunk", "4k"]
    with started(card := card_of("A100"), [*qwen, *flags], monkeypatch) as core:
        capacity = chosen(core, card)
        assert (capacity.rows, capacity.demand.chunk) == (48, 4096)


def test_the_chunk_shrinks_where_sliding_layers_would_fill_the_card(monkeypatch, tmp_path):
    """Gemma-3-27B, with its weights counted at about 4 bits, under the defaults of `LLM`."""
    transformers.Gemma3TextConfig(
        architectures=[import_model("Gemma3ForCausalLM")],
        dtype="bfloat16",
        **GEMMA_27B_SIZES,
    ).save_pretrained(tmp_path)
    card = card_of("RTX 4090", vision=(0, 0), weight_share=0.31)
    words = ["serve", "--engine", "vllm", "--model", str(tmp_path)]
    with started(card, words, monkeypatch, UsageContext.LLM_CLASS) as core:
        assert 512 <= chosen(core, card).demand.chunk < 8192
        assert core.vllm_config.model_config.max_model_len == 2**17
