"""Tiny random models under the real engine, and transformers' answers to compare with."""

import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch
from vllm import LLM, ModelRegistry, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.model_executor.models.registry import _LazyRegisteredModel
from vllm.plugins import load_general_plugins

from kvstream_torch import vllm_args
from tests.hf.models import VOCABULARY, tiny

EXACT = {"format": "fp16", "budget": None, "resident": 256}
SPARSE = {"budget": 256, "resident": 256}  # prompts are several times as long
BLOCK = 128
ENGINE = {
    "dtype": "float32",
    "enforce_eager": True,
    "skip_tokenizer_init": True,
    "max_model_len": 2048,
    "kv_cache_memory_bytes": 2**28,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 256,
    "block_size": BLOCK,
    "disable_log_stats": False,
}
_FOLDER = tempfile.TemporaryDirectory()


@cache
def checkpoint(family):
    model, folder = tiny(family), Path(_FOLDER.name, family)
    model.save_pretrained(folder)
    import_model(type(model).__name__)
    return str(folder)


def import_model(name):
    """Or else vLLM inspects the class in a subprocess, which takes long."""
    load_general_plugins()
    if isinstance(lazy := ModelRegistry.models.get(name), _LazyRegisteredModel):
        ModelRegistry.register_model(name, lazy.load_model_cls())
    return name


@contextmanager
def engine(family="llama", ours=EXACT, **theirs):
    """With `ours=None`, stock vLLM."""
    llm, streaming = None, {} if ours is None else vllm_args(**{"ram": "64m"} | ours)
    try:
        llm = LLM(checkpoint(family), **ENGINE | streaming | theirs)
        yield llm
        if streaming:
            llm.collective_rpc("kvstream_check")
    finally:
        if llm:
            llm.llm_engine.engine_core.shutdown()
        cleanup_dist_env_and_memory()


def text(length, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(2, VOCABULARY, (length,), generator=generator).tolist()


def greedy(tokens, **more):
    return SamplingParams(temperature=0, max_tokens=tokens, logprobs=0, **more)


def generate(llm, prompts, params=None, **more):
    given = [{"prompt_token_ids": prompt, **more} for prompt in prompts]
    return llm.generate(given, params or greedy(6), use_tqdm=False)


def answers(outputs):
    """Each answer's tokens, with their log probabilities."""
    return [
        [(token, step[token].logprob) for token, step in zip(o.token_ids, o.logprobs, strict=True)]
        for output in outputs
        for o in output.outputs
    ]


def assert_as_transformers(outputs, family="llama", sampled=False):
    """Each token is transformers' choice after the same text, and has its probability."""
    for output in outputs:
        for answer in answers([output]):
            tokens, logprobs = zip(*answer, strict=True)
            ids = torch.tensor([[*output.prompt_token_ids, *tokens[:-1]]])
            with torch.no_grad():
                expected = tiny(family)(ids).logits[0, -len(tokens) :].log_softmax(-1)
            assert sampled or expected.argmax(-1).tolist() == list(tokens)
            chosen = expected[range(len(tokens)), tokens]
            torch.testing.assert_close(torch.tensor(logprobs), chosen, atol=5e-3, rtol=0)


def stats(llm):
    return llm.collective_rpc("kvstream_stats")[0]


def metric(llm, name):
    return sum(found.value for found in llm.get_metrics() if found.name == f"vllm:{name}")


def worker(llm):
    return llm.llm_engine.model_executor.driver_worker.worker
