"""What a GPU's user gets: one CUDA graph for all requests, and no wait for the device."""

import warnings

import pytest
import torch

from kvstream_torch import enable
from kvstream_torch._hf import graphs as hf_graphs
from kvstream_torch._hf import step_graph
from kvstream_torch._run.runner import Runner
from kvstream_torch._stream.positions import Positions
from tests.helpers import SPARSE, needs_gpu, relative_error, same_bits
from tests.hf.models import build, logits, prompt
from tests.reuse.asking import settings
from tests.run.replaying import Graphs
from tests.run.running import Scripted, ids, run


@pytest.fixture
def graphs(monkeypatch):
    monkeypatch.setattr(step_graph, "_LEAST_ROOM", 1024)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "this model decodes without")
        yield Graphs(monkeypatch)


def answers(model, prompts, new=5, **options):
    with enable(model, **SPARSE):
        outs = [model.generate(each, **settings(each, new, **options)) for each in prompts]
    return torch.cat([torch.cat(out.logits) for out in outs])


def test_twenty_requests_of_different_lengths_share_one_graph(graphs):
    model, document = build("llama"), prompt(700)
    lengths = torch.randint(2, 700, (20,)).tolist()
    prompts = [document[:, :n] if n % 2 else prompt(n) for n in lengths]
    captured = answers(model, prompts)
    assert graphs.captures == 1 and graphs.replays == 20 * 4 - 1
    assert same_bits(captured, answers(model, prompts, disable_compile=True))


@pytest.mark.parametrize(
    "family", ["mixtral", "granitemoehybrid", "lfm2", "qwen3_5_text", "deepseek_v3"]
)
def test_experts_and_recurrent_layers_are_captured(graphs, family):
    model, prompts = build(family), [prompt(n) for n in (300, 40, 120)]
    captured = answers(model, prompts)
    assert graphs.captures == 1
    assert relative_error(captured, answers(model, prompts, disable_compile=True)) < 1e-4


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}])
def test_a_padded_batch_is_captured(graphs, options):
    model, prompts = build("llama"), [prompt(n, batch=2) for n in (200, 90)]
    for each in prompts:
        each[0, :30] = 0
    captured = answers(model, prompts, **options)
    assert graphs.captures == 1
    assert same_bits(captured, answers(model, prompts, disable_compile=True, **options))


def test_a_graph_that_is_outgrown_is_captured_again_with_twice_the_room(graphs):
    model, prompts = build("llama"), [prompt(n) for n in (20, 1530, 3000, 50)]
    captured = answers(model, prompts, new=12)
    assert graphs.captures == 2
    assert same_bits(captured, answers(model, prompts, new=12, disable_compile=True))


def test_a_returned_cache_is_not_disturbed_by_later_requests(graphs):
    model, first, more = build("lfm2"), prompt(300), prompt(3)
    continued = []
    for eager in (False, True):
        with enable(model, **SPARSE):
            cache = model.generate(
                first, **settings(first, 5, disable_compile=eager)
            ).past_key_values
            model.generate(more, **settings(more, 5, disable_compile=eager))
        continued.append(logits(model, cache, more))
    assert graphs.replays and same_bits(*continued)


def test_changed_weights_are_not_served_by_the_old_graph(graphs):
    model, text = build("llama"), prompt(50)
    with enable(model, **SPARSE):
        model.generate(text, **settings(text, 5))
        model.lm_head.weight = torch.nn.Parameter(-model.lm_head.weight)
        out = model.generate(text, **settings(text, 5))
    assert same_bits(torch.cat(out.logits), answers(model, [text], disable_compile=True))


def test_a_captured_answer_never_waits_for_the_device(graphs, monkeypatch):
    """It passes the end of a group, and takes more RAM."""
    model, text, waits, steps = build("llama"), prompt(240), [], []
    wait = Positions.synchronize
    monkeypatch.setattr(Positions, "synchronize", lambda own: waits.append(1) or wait(own))

    def watch(tokens, scores):
        steps.append(len(waits))
        return scores

    with enable(model, **SPARSE):
        model.generate(text, max_new_tokens=300, do_sample=False, logits_processor=[watch])
    assert graphs.replays == 298 and steps[2] == steps[-1]


def waiting_model():
    model = build("llama")
    norm = model.model.norm
    forward = type(norm).forward
    norm.__class__ = type(
        "Waits", (type(norm),), {"forward": lambda n, x: forward(n, x + 0 * float(x.sum()))}
    )
    return model


@pytest.mark.parametrize(
    ("make", "reason"),
    [(lambda: build("gemma3_text"), "sliding"), (waiting_model, "waits for the device")],
)
def test_a_model_that_cannot_be_captured_says_why_and_answers(graphs, make, reason):
    model, prompts = make(), [prompt(40), prompt(60)]
    with pytest.warns(UserWarning, match=reason) as said:
        eager = answers(model, prompts)
    assert len(said) == 1 and not graphs.captures
    assert same_bits(eager, answers(model, prompts, disable_compile=True))


def test_a_failed_capture_loses_nothing(graphs, monkeypatch):
    def failing(step, device, pool=None):
        graphs.capture(step, device)
        raise RuntimeError("not permitted when capturing")

    monkeypatch.setattr(hf_graphs, "capture", failing)
    model, prompts = build("llama"), [prompt(300), prompt(60)]
    with pytest.warns(UserWarning, match="not permitted"):
        eager = answers(model, prompts)
    assert graphs.captures == 1
    assert same_bits(eager, answers(model, prompts, disable_compile=True))


def served(model, prompts, **options):
    runner = Runner.open(model, rows=3, context=800, **SPARSE | options)
    runner.warm_up()
    generations = run(runner, *(Scripted(each, 2 + len(each) % 7) for each in prompts))
    return torch.cat([each.answered() for each in generations])


@pytest.mark.parametrize(
    ("family", "captures"), [("llama", 3), ("mixtral", 3), ("lfm2", 3), ("deepseek_v3", 3)]
)
def test_the_runner_captures_once_for_each_size(family, captures, monkeypatch, request):
    """Rows that share a pass have graphs for 1, 2 and 3 rows, and the others one each."""
    model, prompts = build(family), [ids(n) for n in torch.randint(1, 400, (12,)).tolist()]
    expected = served(model, prompts)
    graphs = request.getfixturevalue("graphs")
    assert relative_error(served(model, prompts), expected) < 5e-3
    assert graphs.captures == captures and graphs.replays > 10


@needs_gpu
@pytest.mark.gpu
@pytest.mark.filterwarnings("error:this model decodes without")
@pytest.mark.parametrize("family", ["llama", "mixtral", "lfm2"])
def test_real_graphs_give_the_eager_answers(family, monkeypatch):
    model, captures, capture = build(family).cuda(), [], hf_graphs.capture
    monkeypatch.setattr(hf_graphs, "capture", lambda *a: captures.append(1) or capture(*a))
    prompts = [prompt(n).cuda() for n in (400, 30, 700, 90)]
    captured = answers(model, prompts, new=80)
    assert len(captures) == 1
    assert relative_error(captured, answers(model, prompts, new=80, disable_compile=True)) < 0.02
    lists = [each[0].tolist() for each in prompts]
    captured = served(model, lists)
    monkeypatch.setattr(hf_graphs, "captures_on", lambda device: False)
    assert relative_error(captured, served(model, lists)) < 0.02
