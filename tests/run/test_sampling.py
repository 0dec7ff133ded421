import math

import pytest
import torch
from transformers import GenerationConfig

from kvstream_torch._run.sampling import Sampler, Sampling
from tests.hf.models import build

PROMPT = [5, 9, 5, 9, 3]


def drawn_by(sampler, logits):
    sampler.accept(token := int(sampler.choose(logits[None])))
    return token


@pytest.fixture(scope="module")
def model():
    return build("llama", vocab_size=40, initializer_range=0.1)


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"temperature": 0.5, "top_k": 5},
        {"top_p": 0.6, "repetition_penalty": 1.5},
        {"min_p": 0.5, "no_repeat_ngram_size": 2},
        {"typical_p": 0.5, "suppress_tokens": list(range(20))},
        {"eta_cutoff": 0.1, "begin_suppress_tokens": list(range(39))},
        {"epsilon_cutoff": 0.03, "bad_words_ids": [[i] for i in range(20)]},
        {"sequence_bias": [[[7], 9.0]], "eos_token_id": 7, "min_new_tokens": 11},
    ],
    ids=str,
)
def test_it_draws_what_transformers_draws(model, config):
    config = {"top_k": 0, "eos_token_id": None, "pad_token_id": 0, "do_sample": True} | config
    torch.manual_seed(3)
    own = model.generate(
        torch.tensor([PROMPT]),
        max_new_tokens=12,
        return_dict_in_generate=True,
        output_logits=True,
        **config,
    )
    sampler = Sampler(Sampling.of(GenerationConfig(**config), temperature=None), PROMPT, seed=3)
    drawn = [drawn_by(sampler, logits[0]) for logits in own.logits]
    assert drawn == own.sequences[0, len(PROMPT) :].tolist()


def test_each_sequence_has_its_own_generator():
    flat, samplers = torch.zeros(1000), [Sampler(Sampling(), [], s) for s in (1, 1, None, None)]
    draws = [[drawn_by(sampler, flat) for sampler in samplers] for _ in range(8)]
    first, again, *unseeded = zip(*draws, strict=True)
    assert first == again and len({first, *unseeded}) == 3 and not flat.any()


@pytest.mark.parametrize("settings", [{"temperature": 0}, {}, {"top_p": 0.5}], ids=str)
@pytest.mark.parametrize("logits", [[0, math.nan], [-math.inf] * 2, [0, math.inf]], ids=str)
def test_logits_that_are_not_finite_are_an_error(settings, logits):
    with pytest.raises(FloatingPointError):
        drawn_by(Sampler(Sampling(**settings), []), torch.tensor(logits))
