"""What a GPU's user gets: graphs that serve all requests, and one wait for the device in a pass."""

import pytest
import torch
from transformers import GenerationConfig

from kvstream_torch import enable
from kvstream_torch._run.generation import Generation
from kvstream_torch._run.sampling import Sampler, Sampling
from tests.gpu.models import HYBRID, PLAIN, SPARSE, model_of
from tests.helpers import relative_error, same_bits
from tests.hf.models import logits, prompt
from tests.reuse.asking import settings
from tests.run.running import Scripted, engine_for, ids, run
from tests.simulated_gpu import card

pytestmark = pytest.mark.filterwarnings("error:this model decodes without")
SLIDING = "gemma3_text"


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def answers(model, prompts, new=4, **options):
    prompts = [each.cuda() for each in prompts]
    with card.counting() as counts, enable(model, **SPARSE):
        outs = [model.generate(each, **settings(each, new, **options)) for each in prompts]
    return torch.cat([torch.cat(out.logits) for out in outs]), counts


def eager(model, prompts, new=4):
    scores, counts = answers(model, prompts, new, disable_compile=True)
    assert not counts.captures
    return scores


@pytest.mark.parametrize(
    "family", [SLIDING, *slow(PLAIN, HYBRID, "mixtral", "lfm2", "gpt_oss", "gemma4_text")]
)
def test_padded_batches_of_any_length_share_one_graph(family):
    model = model_of(family, attention="eager" if family == "gpt_oss" else "sdpa")
    prompts = [prompt(n, batch=2) for n in (60, 30)]
    for each in prompts:
        each[0, :9] = 0
    captured, counts = answers(model, prompts)
    assert (counts.captures, counts.replays) == (1, 5)
    assert relative_error(captured, eager(model, prompts)) < 1e-4


def test_a_returned_cache_is_not_disturbed_by_later_requests():
    model, first, more = model_of(HYBRID), prompt(40).cuda(), prompt(3).cuda()
    continued = []
    for is_eager in (False, True):
        with enable(model, **SPARSE):
            out = model.generate(first, **settings(first, 4, disable_compile=is_eager))
            model.generate(more, **settings(more, 4, disable_compile=is_eager))
        continued.append(logits(model, out.past_key_values, more[:, :1]))
    assert same_bits(*continued)


def test_changed_weights_are_not_served_by_the_old_graph():
    model, text = model_of(), prompt(20).cuda()
    with enable(model, **SPARSE):
        model.generate(text, **settings(text, 4))
        model.lm_head.weight = torch.nn.Parameter(-model.lm_head.weight)
        out = model.generate(text, **settings(text, 4))
    assert same_bits(torch.cat(out.logits), eager(model, [text]))


def test_a_hook_that_watches_sees_every_step():
    model, text, seen = model_of(), prompt(20).cuda(), []
    with enable(model, **SPARSE, trust_hooks=True):
        model.generate(text, **settings(text, 4))
        model.lm_head.register_forward_hook(lambda *call: seen.append(1))
        with pytest.warns(UserWarning, match="forward hooks"):
            model.generate(text, **settings(text, 4))
    assert len(seen) == 4


def test_a_model_that_waits_for_the_device_says_so_and_answers():
    model, prompts = model_of("llama"), [prompt(20), prompt(30)]
    norm = type(model.model.norm)
    waits = {"forward": lambda own, x: norm.forward(own, x + 0 * float(x.sum()))}
    model.model.norm.__class__ = type("Waits", (norm,), waits)
    with (
        pytest.warns(UserWarning, match="waits for the device") as said,
        card.counting() as counts,
    ):
        generations = run(engine_for(model, **SPARSE), *(Scripted(x[0].tolist()) for x in prompts))
    assert len(said) == 1 and not counts.captures and all(x.finish == "length" for x in generations)


def test_a_failed_capture_loses_nothing_and_leaves_its_stream():
    model, prompts, stream = model_of(), [prompt(20), prompt(30)], torch.cuda.current_stream()
    card.failing_captures = 1
    with pytest.warns(UserWarning, match="capturing failed"):
        uncaptured, _ = answers(model, prompts)
    assert torch.cuda.current_stream() == stream
    assert same_bits(uncaptured, eager(model, prompts))


@pytest.mark.parametrize("family", [HYBRID, *slow(PLAIN, SLIDING)])
def test_rows_that_come_and_go_and_their_drafts_replay_graphs(family):
    model, text = model_of(family), ids(24)
    engine = engine_for(model, rows=2, context=200, format="int8", **SPARSE)
    engine.warm_up()
    generations = [Scripted(text, [*text[:14], 1, 1]), Scripted(ids(20), 3), Scripted(ids(18), 2)]
    with card.counting() as counts:
        run(engine, *generations)
    counters = engine.counters()
    assert counters.accepted_tokens > 5 and not counts.captures
    assert counts.replays >= counters.passes - 6  # each prompt has one or two chunks
    plain = engine_for(model, rows=2, context=200, graphs=False, drafts=False, **SPARSE)
    again = run(plain, *(Scripted(each.prompt, each.tokens) for each in generations))
    for ours, theirs in zip(generations, again, strict=True):
        assert relative_error(ours.answered(), theirs.answered()) < 1e-4


class AnyButOne:
    def ahead(self, draft):
        return [torch.arange(257, device="cpu") != 1] * (1 + len(draft))

    def accept(self, token):
        assert token != 1


def test_a_pass_waits_once_whatever_its_rows_ask_for():
    engine = engine_for(model_of(), rows=4, context=200, **SPARSE)
    rules = GenerationConfig(no_repeat_ngram_size=2, bad_words_ids=[[5, 6]], typical_p=0.9)
    penalties = {"repetition_penalty": 1.2, "presence_penalty": 0.5, "frequency_penalty": 0.5}
    for settings_ in (
        Sampling(temperature=0),
        Sampling(top_p=0.9, top_k=40, min_p=0.01, logit_bias={3: 1.0}, **penalties),
        Sampling(checkpoint=rules),
    ):
        sampler = Sampler(settings_, text := ids(20), 0, AnyButOne())
        engine.submit(Generation(text, 9, sampler, alternatives=3))
    for _ in range(3):
        engine.step()
    with card.counting() as counts:
        for _ in range(3):
            engine.step()
    assert (counts.waits, counts.replays) == (3, 3), counts.waited_at
