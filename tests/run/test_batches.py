"""A padded batch under `enable`: each row resumes from its own longest prefix."""

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from kvstream_torch import enable
from tests.helpers import relative_error
from tests.hf.models import build, prompt
from tests.reuse.asking import EXACT, ask, counting, joined, reused, settings

HYBRIDS = ["gemma3_text", "qwen3_5_text"]


def padded(*rows):
    return pad_sequence([row[0] for row in rows], batch_first=True, padding_side="left")


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_each_row_resumes_from_its_own_prefix(family):
    model, first, second = build(family), prompt(200), prompt(90) % 9 + 2
    first[0, 0] = 50
    with enable(model, chunk=64, **EXACT) as switch:
        ask(model, first)
        ask(model, second)
        rows = joined(first, prompt(7)), joined(second[:, :60], prompt(30)), torch.full((1, 5), 60)
        with switch.request() as request:
            answers = ask(model, padded(*rows))[0]
        assert (request.reused, request.prompt_tokens) == (200 + 60, 207 + 90 + 5)
        assert switch.stats().prompt_tokens == 200 + 90 + 302
        turn = answers[1:2, -93:]  # each row's answer is kept too
        assert reused(model, joined(turn, prompt(4))) == 92


@pytest.mark.parametrize("family", HYBRIDS)
def test_each_row_of_a_hybrid_resumes_and_the_returned_cache_goes_on(family):
    model, first, second = build(family), prompt(100), joined(prompt(1), prompt(10))[:, 1:]
    with enable(model, chunk=64, **EXACT) as switch:
        turns = [joined(ask(model, each)[0], prompt(7)) for each in (first, second)]
        with switch.request() as request:
            ids = ask(model, padded(*turns, torch.full((1, 5), 60)))[0]
        assert request.reused == 102 + 12
    ours = model.generate(ids, **settings(ids, past_key_values=request.cache))
    theirs = model.generate(ids, **settings(ids))
    assert relative_error(torch.stack(ours.logits), torch.stack(theirs.logits)) < 5e-3


@pytest.mark.parametrize("family", ["llama", *HYBRIDS])
def test_what_the_rows_share_is_read_once(family):
    model, document = build(family), prompt(300)
    questions = [torch.full((1, length), length) for length in (5, 9, 12)]
    ids = padded(*(torch.cat([document, question], 1) for question in questions))
    with enable(model, chunk=128, **EXACT) as switch:
        with counting(model) as widths:
            model.generate(ids, **settings(ids, new=1))
        assert sum(widths) <= 300 + 26
        assert switch.stats().reused_tokens == 2 * 300
        ask(model, ids)


@pytest.mark.parametrize("options", [{"num_beams": 2}, {"num_return_sequences": 2}])
@pytest.mark.parametrize("family", ["llama", *HYBRIDS])
def test_beams_and_samples_of_a_padded_batch(family, options):
    model, ids = build(family), padded(prompt(80), prompt(30))
    options = options | {
        "do_sample": "num_beams" not in options,
        "attention_mask": (ids != 0).long(),
    }

    def answer():
        torch.manual_seed(0)
        return model.generate(ids, max_new_tokens=5, **options)

    expected = answer()
    with enable(model, **EXACT) as switch:
        assert torch.equal(answer(), expected) and torch.equal(answer(), expected)
        assert switch.stats().prompt_tokens == 220
        assert 108 - 32 * (family != "llama") <= switch.stats().reused_tokens <= 108


def test_a_row_of_one_token_does_not_stop_the_others_resuming():
    model, document = build("llama"), prompt(100)
    with enable(model, **EXACT) as switch:
        ask(model, document)
        ask(model, padded(document, torch.ones(1, 1, dtype=torch.long)))
        assert switch.stats().reused_tokens == 99


def test_a_batch_can_be_cancelled_between_chunks():
    model, ids = build("llama"), padded(prompt(300), prompt(200))

    def cancel(held, total):
        if held > 100:
            raise TimeoutError

    with enable(model, chunk=64, **EXACT) as switch:
        with pytest.raises(TimeoutError), switch.request(cancel):
            model.generate(ids, **settings(ids))
        assert reused(model, ids[:1]) == 64
