"""Drafts save passes, and change no answer."""

import numpy as np
import pytest
import torch
from transformers import GenerationConfig

from kvstream_torch._run.drafts import Drafter
from kvstream_torch._run.generation import Generation
from kvstream_torch._run.sampling import Sampler, Sampling
from tests.hf.models import EXACT, VOCABULARY, tiny
from tests.run.running import Scripted, engine_for, ids, run

FAMILIES = ["llama", "gpt2", "gemma3_text", "gpt_oss", "qwen3_5_text", "lfm2"]


def edited_copy(text):
    return [*text[:40], 1, 1, *text[45:90], 1, *text[91:]]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_copy_with_edits_takes_few_passes_and_has_the_logits_of_plain_steps(family):
    engine, text = engine_for(tiny(family), **EXACT), ids(130)
    if engine.anatomy.why_no_drafts:
        pytest.skip(engine.anatomy.why_no_drafts)  # on older releases of transformers
    (copy,) = run(engine, Scripted(text, edited_copy(text)))
    copy.check(tiny(family))
    counters = engine.counters()
    assert counters.drafted_tokens > counters.accepted_tokens > 80 and counters.passes < 50
    (again,) = run(engine, Scripted([*text, *copy.tokens, 5]))  # what is kept has no draft in it
    assert again.reused == len(text) + len(copy.tokens) - 1
    again.check(tiny(family))


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "lfm2"])
def test_a_draft_is_checked_beside_other_rows(family):
    engine, text = engine_for(tiny(family), **EXACT), ids(130)
    generations = run(engine, Scripted(ids(20), ids(127)), Scripted(text, edited_copy(text)))
    for each in generations:
        each.check(tiny(family))
    assert engine.counters().accepted_tokens > 40 and engine.counters().passes < 127 + 8


def test_drafts_back_off_where_they_fail():
    """Each run of five tokens has come before, and never goes on as it did."""
    phrase, engine = [2, 3, 4, 5, 6], engine_for(tiny("llama"), **EXACT)
    answer = [token for last in range(10, 90) for token in (*phrase, last)]
    run(engine, Scripted(ids(10), answer))
    assert 0 < engine.counters().drafted_tokens < len(answer) // 10


class Even:
    """Only even tokens may follow token 8."""

    last = None

    def ahead(self, draft):
        masks = []
        for last, token in zip([self.last, *draft], [*draft, None], strict=True):
            masks.append((torch.arange(VOCABULARY) % 2 == 0) | (last != 8))
            if token is None or not masks[-1][token]:
                return masks

    def accept(self, token):
        assert self.last != 8 or token % 2 == 0
        self.last = token


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0},
        {"temperature": 0.7, "top_p": 0.9},
        {"temperature": 0.5, "repetition_penalty": 1.1, "frequency_penalty": 0.02},
        {"temperature": 0, "checkpoint": GenerationConfig(no_repeat_ngram_size=9)},
    ],
    ids=["greedy", "nucleus", "penalties", "rules"],
)
def test_a_seed_gives_the_same_answer_and_log_probabilities_with_drafts(settings):
    prompt, answers = [7, 8, 9, 7, 8, 7, 7, 8, 9, 9] * 4, []
    sampling = Sampling(logit_bias={7: 7.0, 8: 7.0, 9: 7.0}, **settings)
    for drafts in (False, True):
        engine, scores = engine_for(tiny("llama"), **EXACT, drafts=drafts), []

        def on_token(token, logprobs, scores=scores):
            scores.append([logprobs.own, *logprobs.likeliest[1]])
            return len(scores) == 90

        sampler = Sampler(sampling, prompt, 3, Even())
        (done,) = run(engine, Generation(prompt, 200, sampler, on_token, alternatives=2))
        assert (done.finish, bool(engine.counters().accepted_tokens)) == ("stop", drafts)
        answers.append((done.tokens, torch.tensor(scores)))
    assert answers[0][0] == answers[1][0]
    torch.testing.assert_close(answers[0][1], answers[1][1], atol=1e-3, rtol=0)


def test_the_longest_match_wins_and_then_the_latest():
    text = [1, 2, 3, 4, 50, 9, 2, 3, 4, 60, 1, 2, 3, 4, 70, 8, 2, 3, 4, 80, 1, 2, 3, 4]
    assert Drafter(np.array(text)).guess(2).tokens == [70, 8]
    assert not Drafter(np.array(text[:8])).guess(2).tokens
