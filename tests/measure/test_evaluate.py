"""evaluate's figures, against runs that take none of its short cuts."""

import pickle
import re
from dataclasses import asdict

import pytest
import torch
import transformers

from kvstream_torch import StreamingCache
from kvstream_torch._base.options import Options
from kvstream_torch._measure import asking, feeding
from kvstream_torch._measure.comparison import compare
from kvstream_torch._measure.dense import run_dense
from kvstream_torch._measure.evaluate import evaluate
from kvstream_torch._measure.feeding import Feeder
from kvstream_torch._measure.intervals import mean_interval, share_interval
from kvstream_torch._measure.progress import silent
from kvstream_torch._measure.recall import outcomes, task_score
from kvstream_torch._measure.tasks import TASKS, Item, plant
from tests.hf.models import build, logits, prompt, tiny
from tests.hf.tokenizer import byte_tokenizer


def true_kl(model, ids, sizes, scored, **options):
    caches = transformers.DynamicCache(config=model.config), StreamingCache(model, **options)
    with caches[1].contents.reading(sum(sizes)):
        dense, ours = (
            logits(model, cache, ids[:, :-1], [*sizes, *[1] * scored])[0, -scored:].log_softmax(-1)
            for cache in caches
        )
    return float(torch.nn.functional.kl_div(ours, dense, log_target=True, reduction="batchmean"))


@pytest.mark.parametrize("family", ["llama", "gemma4_text", "qwen3_5_text", "qwen4_text", "lfm2"])
@pytest.mark.parametrize("prefill", ["dense", "sparse"])
def test_the_loss_is_that_of_a_real_prefill(family, prefill):
    model, ids = tiny(family), prompt(409)
    options = {"budget": 256, "format": "q4", "prefill": prefill}
    result = evaluate(model, ids, 8, **options)
    assert result.kl == pytest.approx(true_kl(model, ids, [400], 8, **options), rel=0.02)
    low, high = result.intervals["kl"]
    assert result.noise_floor < 1e-6 < low < result.kl < high


def test_perplexity_is_the_models_own_on_the_last_tokens():
    ids = prompt(300)
    labels = ids.where(torch.arange(300) >= 280, -100)
    result = evaluate(tiny(), ids[0].tolist(), 20, budget=None, format="fp16")
    expected = float(tiny()(ids, labels=labels).loss.exp())
    assert (result.dense_perplexity, result.perplexity) == pytest.approx([expected] * 2, rel=1e-3)
    assert result.top_agreement == 1 and result.cells == pytest.approx(289.5)


@pytest.mark.parametrize(
    ("options", "losing"),
    [
        ({"format": "q4", "budget": None}, {"format"}),
        ({"format": "q4", "budget": 2048, "threshold": 0}, {"format"}),
        ({"format": "fp16", "budget": 256, "prefill": "dense"}, {"selection"}),
    ],
)
def test_each_loss_is_laid_at_its_own_stage(options, losing):
    result = evaluate(tiny(), prompt(1400), 20, **options)
    assert {stage for stage, kl in result.losses.items() if kl > result.kl / 20} == losing


def test_settings_share_a_prefill_and_a_stored_dense_run():
    model, ids = tiny(), prompt(1309)
    tokens = ids[0].tolist()
    dense = pickle.loads(pickle.dumps(run_dense(model, tokens[:1300], tokens[1300:], {})))
    changes = [{}, {"format": "q4"}, {"resident": 256, "evict": "lrfu"}, {"prefill": "dense"}]
    changes += [{"stickiness": 1}, {"threshold": 0}]
    settings = [Options.parse(**{"budget": 256, "prefill": "sparse"} | c) for c in changes]
    labels = []
    results = list(
        compare(model, dense, settings, False, lambda *bar: labels.append(bar[0]) or silent(*bar))
    )
    assert labels.count("sparse prefill") == 3
    assert results[0].kl == results[2].kl
    assert results[0].stats.device_bytes > results[2].stats.device_bytes
    for options, result in zip(settings[:2], results, strict=False):
        expected = true_kl(model, ids, [1024, 276], 8, **asdict(options))
        assert result.kl == pytest.approx(expected, rel=1e-3)


def test_the_noise_floor_follows_the_dtype():
    ids = prompt(200)
    floors = [
        evaluate(build("llama").to(dtype), ids, 32, split=False).noise_floor
        for dtype in (torch.float32, torch.float16, torch.bfloat16)
    ]
    assert 10 * floors[0] < floors[1] < floors[2] / 10


@pytest.mark.parametrize("family", ["llama", "gemma4_text", "qwen3_5_text"])
def test_a_kept_run_is_not_read_again(family, tmp_path, monkeypatch):
    model, ids, fed = tiny(family), prompt(409), []
    settings = {"budget": 256, "split": False, "keep": tmp_path / "runs"}

    def counting(model, cache, tokens, feed=feeding.feed, **how):
        fed.append(len(tokens))
        return feed(model, cache, tokens, **how)

    monkeypatch.setattr(feeding, "feed", counting)
    first = evaluate(model, ids, 8, **settings)
    fed.clear()
    assert evaluate(model, ids, 8, **settings).kl == first.kl and sum(fed) == 8
    densely = evaluate(model, ids, 8, **settings, prefill="dense")
    assert sum(fed) == 16
    evaluate(model, (ids + 1) % 90, 8, **settings)
    assert sum(fed) > 800
    assert densely.kl == evaluate(model, ids, 8, budget=256, split=False, prefill="dense").kl


def test_a_kept_run_serves_no_other_model_and_a_damaged_one_is_named(tmp_path):
    model, ids = build("llama"), prompt(100)
    first = evaluate(model, ids, 8, keep=tmp_path)
    with torch.no_grad():
        model.model.layers[0].self_attn.v_proj.weight.mul_(3)
    second = evaluate(model, ids, 8, keep=tmp_path)
    assert first.dense_perplexity != second.dense_perplexity
    assert second.kl == evaluate(model, ids, 8).kl
    for path in tmp_path.glob("*.dense-cache.pt"):
        path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(ValueError, match=r"dense-cache\.pt is damaged"):
        evaluate(model, ids, 8, keep=tmp_path)


@pytest.mark.parametrize("streamed", [False, True])
def test_feeding_the_answer_finds_what_greedy_decoding_does(streamed):
    model = tiny()
    cache = StreamingCache(model, budget=256) if streamed else transformers.DynamicCache()
    feeder = Feeder(model, cache)
    feeder(prompt(600)[0].tolist())
    items, probabilities, talk = [], [], feeder.fork()
    for wrong_at in (None, 0, None, 4):
        question, answer, probability = prompt(24)[0].tolist(), [], 1.0
        last = talk.read(question, 1)[0]
        for place in range(5):
            answer.append(int(last.argmin() if place == wrong_at else last.argmax()))
            probability *= float(last.softmax(-1)[answer[-1]])
            last = talk(answer[-1:])[0]
        items.append(Item(question, answer, 0))
        probabilities.append(probability)
    scores = asking.ask(feeder, {"keys": items}, 16)["keys"]
    asked = outcomes(items, scores, scores)
    assert [one.found for one in asked] == [True, False, True, False]
    assert [one.probability for one in asked] == pytest.approx(probabilities, rel=1e-3, abs=0)
    assert cache.get_seq_length() == 600


def test_recall_is_paired_and_goes_by_depth():
    """Dense attention's probabilities vary widely, and ours are always a tenth lower."""
    right = torch.linspace(0.205, 0.905, 64)
    items = [Item([0], [0], depth / 128) for depth in range(64)]
    ours, dense = (torch.stack([p, 1 - p], 1).log() for p in (right - 0.1, right))
    score = task_score(outcomes(items, ours, dense))
    recall = score.recall
    assert (recall.found, recall.dense_found) == ((right > 0.6).sum(), (right > 0.5).sum())
    assert recall.intervals["probability_change"] == pytest.approx((-0.1, -0.1), abs=1e-5)
    low, high = recall.intervals["found_change"]
    assert low < (recall.found - recall.dense_found) / 64 < high < 0
    assert recall.kl == pytest.approx(float((dense.exp() * (dense - ours)).sum(1).mean()))
    assert [part and part.items for part in score.by_depth] == [32, 32, None, None]
    assert score.by_depth[0].dense_probability == pytest.approx(float(right[:32].mean()))


def test_every_answer_follows_from_the_planted_text():
    tokenizer, names = byte_tokenizer(), TASKS
    filler = torch.randint(97, 123, (30000,)).to(torch.uint8).numpy().tobytes().decode()
    tokens, tasks = plant(tokenizer.encode(filler), tokenizer, names, 5, 128)
    text = tokenizer.decode(tokens)
    asked = {
        name: [
            (tokenizer.decode(question).splitlines()[-1], tokenizer.decode(answer), depth)
            for question, answer, depth in items
        ]
        for name, items in tasks.items()
    }
    assert len(text) == 30000 and [len(tasks[name]) for name in names] == [128, 32, 32, 32, 64]

    def following(opening):
        return re.findall(rf"\n{opening}( \w+)", text)

    for opening, answer, depth in asked["keys"]:
        assert following(opening) == [answer]
        assert text.index(f"\n{opening}") == round(depth * 30000)
    for opening, answer, _ in asked["values"]:
        assert following(opening)[2:] == [answer]
    for opening, answer, _ in asked["counting"]:
        assert (following(opening).count(answer), len(following(opening))) == (5, 6)
    for opening, answer, _ in asked["chain"]:
        link, source = (opening + answer).splitlines()
        assert text.index(f"\n{source}.\n") < text.index(f"\n{link}\n")
    assert all(cue + answer in text for cue, answer, _ in asked["copying"])
    depths = sorted(depth for _, _, depth in asked["keys"])
    assert depths[0] < 0.1 and depths[-1] > 0.9
    assert asking.room(tasks) <= asking.ROOM
    assert plant(tokenizer.encode(filler), tokenizer, names, 5, 128) == (tokens, tasks)
    assert plant(tokenizer.encode(filler), tokenizer, names, 6, 128)[0] != tokens
    fitted = (plant([97] * length, tokenizer, ["keys"], 5)[1] for length in (1000, 8000, 16000))
    assert [len(own["keys"]) for own in fitted] == [16, 32, 64]


def test_intervals_cover_the_truth_and_allow_for_runs():
    samples = torch.empty(200, 256).exponential_()
    covered = sum(low < 1 < high for low, high in map(mean_interval, samples))
    assert 170 <= covered < 200
    runs = samples[0, :32].repeat_interleave(8)
    widths = [high - low for low, high in map(mean_interval, (runs, runs[torch.randperm(256)]))]
    assert widths[0] > 1.5 * widths[1]
    assert share_interval(8, 16) == pytest.approx((0.28, 0.72), abs=1e-3)
    assert share_interval(16, 16) == pytest.approx((0.8064, 1), abs=1e-3)


@pytest.mark.parametrize(
    ("ids", "arguments", "message"),
    [
        (prompt(300, batch=2), {}, "one sequence"),
        ("some text", {}, "one sequence"),
        ({"input_ids": [1, 2]}, {}, "one sequence"),
        (torch.rand(300), {}, "one sequence"),
        ([96] * 300, {}, "vocabulary"),
        ([], {}, "longer text"),
        ([5] * 257, {}, "longer text"),
        ([5] * 300, {"tasks": "all"}, "tokenizer="),
        ([5] * 300, {"tasks": ["sums"]}, "counting"),
        ([5] * 300, {"tasks": "needles"}, "removed; 'keys'"),
        ([5] * 300, {"tasks": "keys", "tokenizer": byte_tokenizer()}, "longer context"),
        ([5] * 300, {"items": 500}, "at most 128"),
        ([5] * 300, {"budgets": 1}, "unknown option"),
    ],
)
def test_bad_input_is_refused_by_name(ids, arguments, message):
    with pytest.raises(ValueError, match=message):
        evaluate(tiny(), ids, **arguments)


def test_a_steered_model_is_measured_and_its_runs_are_never_kept(tmp_path):
    model, ids = tiny(), prompt(409)
    plain = evaluate(model, ids, 8, budget=256)
    with model.get_input_embeddings().register_forward_hook(lambda _, given, out: -out):
        steered = evaluate(model, ids, 8, budget=256)
        assert steered.losses.keys() == plain.losses.keys()
        assert steered.dense_perplexity != plain.dense_perplexity
        with pytest.raises(ValueError, match=r"has a forward hook.*leave out keep="):
            evaluate(model, ids, 8, budget=256, keep=tmp_path)
