"""A prompt that RAM cannot hold is refused before any of it is read."""

import re
from contextlib import nullcontext

import pytest
import torch

from kvstream_torch import StreamingCache, enable
from kvstream_torch._base import ram
from tests.hf.models import build, prompt

TOKENS, MIB = 2**14, 2**20
# In int8, this many tokens take 8.25 MiB of pages in each layer, and as much again in its pools.
SIZES = {"num_hidden_layers": 4, "num_attention_heads": 2, "head_dim": 128}


class Read(Exception):
    """The model's first layer was reached."""


@pytest.fixture
def model():
    def stop(*args):
        raise Read

    model = build("llama", max_position_embeddings=2 * TOKENS, **SIZES)
    model.model.layers[0].register_forward_pre_hook(stop)
    return model


def ask(model, way, ids, mask, **options):
    settings = {"attention_mask": mask, "max_new_tokens": 2}
    if way != "enable":
        settings["past_key_values"] = StreamingCache(model, **options)
        settings["prefill_chunk_size"] = 512 if way == "chunks" else None
    with enable(model, **options) if way == "enable" else nullcontext():
        model.generate(ids, **settings)


@pytest.mark.parametrize("way", ["whole", "chunks", "enable"])
def test_all_layers_and_their_pools_are_counted(model, way, monkeypatch):
    ids = prompt(TOKENS)
    monkeypatch.setattr(ram, "available_ram", lambda: 50 * MIB)
    with pytest.raises(MemoryError, match="more RAM") as refusal:
        ask(model, way, ids, torch.ones_like(ids))
    assert 66 < int(re.search(r"needs (\d+) MiB", str(refusal.value))[1]) < 76
    with pytest.raises(Read):
        ask(model, way, ids, torch.ones_like(ids), budget=256, resident=256)


def test_padding_is_not_counted(model, monkeypatch):
    mask = torch.ones_like(ids := prompt(TOKENS, batch=2))
    monkeypatch.setattr(ram, "available_ram", lambda: 100 * MIB)
    with pytest.raises(MemoryError):
        ask(model, "whole", ids, mask)
    mask[1, :-100] = 0
    with pytest.raises(Read):
        ask(model, "whole", ids, mask)
