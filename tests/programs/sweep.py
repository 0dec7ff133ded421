"""Tries every causal language model of the installed transformers beside its own cache.

    python -m tests.programs.sweep [--attention eager] [--write] [MODEL_TYPE ...]

It exits with 1 if a model is answered wrongly or fails with anything but a refusal. `--write`
puts the table in docs/models.md.
"""

import argparse
import contextlib
import copy
import re
import sys
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from kvstream_torch import StreamingCache, enable
from kvstream_torch._hf.feeding import cache_keyword, feed
from tests.programs.shrinking import DEPTH, outline, tiny_model
from tests.run.running import Scripted, engine_for, run

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
EXACT = {"format": "fp16", "budget": None}
TOLERANCE = 0.02  # of the logits' standard deviation; fp16 pages alone cost about 0.003
PROMPT, PADDING, SEEDS = 330, 11, 3
EVERY, SOME = "Every layer is streamed", "Full-attention layers are streamed"
NONE, UNTRIED = "No layer can be streamed", "Not tried: it does not run tiny with its own cache"
TURNS = ", and requests take turns"
STREAMED = (EVERY, EVERY + TURNS, SOME, SOME + TURNS)
REFUSED, FAILED = "Refused: ", "FAILED: "


def chat(model, cache, seed, turns=(PROMPT, 20, 3)):
    """The logits of a left-padded batch over some turns. The answers' tokens are fixed."""
    random = torch.Generator().manual_seed(seed)
    ids, rows = torch.zeros(2, 0, dtype=torch.long), []
    for length in turns:
        ids = torch.cat([ids, torch.randint(3, 100, (2, length), generator=random)], 1)
        ids[0, :PADDING] = 0
        script = {"prefix_allowed_tokens_fn": lambda row, held: [3 + len(held) % 90]}
        answer = generate(model, cache, ids, 3, **script)
        ids, rows = answer.sequences, [*rows, *answer.logits]
    return torch.stack(rows)


def after_a_rejected_draft(model, cache, seed):
    ids = torch.randint(3, 100, (1, 90), generator=torch.Generator().manual_seed(seed))
    feed(model, cache, ids[:, :80])
    cache.activate_past_recording()
    feed(model, cache, ids[:, 89:])
    cache.crop(-1)
    return feed(model, cache, ids[:, 80:84], keep=4)


def document_and_questions(seed):
    random = torch.Generator().manual_seed(seed)
    document, *own = (
        torch.randint(3, 100, (n,), generator=random).tolist() for n in (40, 9, 1, 21)
    )
    return document, [document + question for question in own]


def alone(model, prompt, answer):
    """The logits of one request, with transformers' own cache."""
    script = {"prefix_allowed_tokens_fn": lambda row, held: [answer[len(held) - len(prompt)]]}
    ids = torch.tensor([prompt])
    return torch.cat(generate(model, own_cache(model), ids, len(answer), **script).logits)


def questions(model, cache, seed):
    """Three on one document, whose answers copy from it. Where `cache` is ours the engine answers:
    its rows share the document and their passes, check drafts, and on a GPU replay graphs."""
    document, prompts = document_and_questions(seed)
    answers = [[*document[:9], 5, 6], [7] * 3, document[20:27]]
    if not isinstance(cache, StreamingCache):
        return torch.cat([alone(model, *pair) for pair in zip(prompts, answers, strict=True)])
    engine = engine_for(model, rows=2, context=100, chunk=32, **EXACT)
    engine._token_cost = 0.01  # so that even a mixture of experts finds drafts worth checking
    generations = run(engine, *map(Scripted, prompts, answers))
    logits = torch.cat([each.answered() for each in generations])
    counters, anatomy = engine.counters(), engine.anatomy
    assert counters.reused_tokens >= 40 * anatomy.resumes, "the document is read again"
    assert counters.accepted_tokens or anatomy.why_no_drafts, "no draft is taken"
    return logits


def batch(model, cache, seed):
    """The same questions as a padded batch under `enable`, after one of them alone."""
    prompts, answer = document_and_questions(seed)[1], [5, 6, 7]
    if not isinstance(cache, StreamingCache):
        return torch.cat([alone(model, prompt, answer) for prompt in prompts])
    ids = pad_sequence(list(map(torch.tensor, prompts)), batch_first=True, padding_side="left")
    resumes = cache.contents.can_resume
    script = {"prefix_allowed_tokens_fn": lambda row, held: [answer[len(held) - ids.shape[1]]]}
    with enable(model, chunk=32, **EXACT) as switch:
        generate(model, None, ids[2:], 1, **script)
        logits = generate(model, None, ids, 3, **script).logits
        assert switch.stats().reused_tokens >= 80 * resumes, "its rows do not resume"
    return torch.stack(logits, 1).flatten(0, 1)


def generate(model, cache, ids, tokens, **options):
    return model.generate(
        ids,
        attention_mask=(ids != 0).long(),
        generation_config=transformers.GenerationConfig(
            max_new_tokens=tokens, do_sample=False, num_beams=1, pad_token_id=0, use_cache=True
        ),
        output_logits=True,
        return_dict_in_generate=True,
        **{cache_keyword(model): cache} | options,
    )


def own_cache(model):
    return transformers.DynamicCache(config=model.config)


def compare(name, scenario, model, expected):
    """Rounding can tip a router or an indexer on one prompt, but not on every one."""
    errors = []
    for seed in range(SEEDS):
        expected = scenario(model, own_cache(model), seed) if seed else expected
        actual = scenario(model, StreamingCache(model, **EXACT), seed)
        errors.append(float((actual - expected).abs().max() / expected.std()))
        if errors[-1] <= TOLERANCE:
            return
    raise AssertionError(f"{name} is off by {min(errors):.3f}")


def check_sparse_and_saved(model):
    """The pool changes no bit, and neither does a trip through a file."""
    ample, small = (StreamingCache(model, budget=256, resident=size) for size in (1024, 64))
    first, second = (chat(model, cache, 0, turns=(PROMPT,)) for cache in (ample, small))
    assert first.isfinite().all() and torch.equal(first, second), "the pool changes the output"
    assert small.stats().misses > ample.stats().misses > 0, "nothing is streamed"
    with tempfile.TemporaryDirectory() as folder:
        small.save(path := Path(folder) / "cache")
        loaded = StreamingCache.load(path, model)
    assert torch.equal(loaded.tokens, small.tokens), "saving loses the tokens"
    mask = torch.nn.functional.pad(small.tokens != 0, (0, 2), value=True).long()
    more = torch.full((2, 2), 7)
    resumed = (feed(model, c, more, attention_mask=mask) for c in (copy.deepcopy(small), loaded))
    assert torch.equal(*resumed), "a loaded cache answers differently"


def working_model(model_type, attention):
    for depth in (DEPTH, None):
        with contextlib.suppress(Exception):
            model = tiny_model(model_type, depth, attention)
            expected = chat(model, own_cache(model), 0)
            if expected.isfinite().all() and expected.std() > 0:
                return model, expected
    return None, None


def try_model(model_type, attention):
    full_size = None
    with contextlib.suppress(Exception):
        full_size = outline(transformers.CONFIG_MAPPING[model_type]())
        own_cache(full_size)
    try:
        StreamingCache(full_size)
    except Exception as error:
        if "kvstream cannot serve" in str(error) and "causal" not in str(error):
            raise
    model, expected = working_model(model_type, attention)
    if model is None:
        return UNTRIED
    compare("a chat", chat, model, expected)
    compare("the engine", questions, model, questions(model, None, 0))
    turns = TURNS if engine_for(model, context=100).why_turns else ""
    if not turns:
        compare("enable", batch, model, batch(model, None, 0))
    cache = StreamingCache(model)
    if not cache.streams:
        return NONE
    check_sparse_and_saved(model)
    try:
        expected = after_a_rejected_draft(model, own_cache(model), 0)
    except Exception:
        expected = None  # transformers cannot take back this model's recurrent state
    if expected is not None:
        compare("a rollback", after_a_rejected_draft, model, expected)
    return (EVERY if len(cache.streams) == len(cache.layers) else SOME) + turns


def verdict(model_type, attention=None):
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(None):
        try:
            with torch.inference_mode():
                return try_model(model_type, attention)
        except Exception as error:
            if refused := re.match(r"kvstream cannot serve \S+: (.*);", str(error)):
                return REFUSED + refused[1]
            return f"{FAILED}{type(error).__name__}: {error}"


def table(verdicts):
    groups = defaultdict(list)
    for model_type, result in verdicts.items():
        groups[result].append(f"`{model_type}`")
    refusals = sorted(
        groups.keys() - {*STREAMED, NONE, UNTRIED}, key=lambda r: (-len(groups[r]), r)
    )
    rows = [
        f"| {result} | {len(groups[result])} | {', '.join(groups[result])} |"
        for result in (*STREAMED, NONE, *refusals, UNTRIED)
        if groups[result]
    ]
    header = f"| With transformers {transformers.__version__} | Count | Model types |"
    return "\n".join([header, "|---|---|---|", *rows, ""])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model_types", nargs="*")
    parser.add_argument("--attention", help="an implementation, instead of each model's default")
    parser.add_argument("--write", action="store_true", help="rewrite the table in the docs")
    args = parser.parse_args()
    if args.write and args.model_types:
        parser.error("--write needs a sweep of all models")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    verdicts = {}
    for model_type in args.model_types or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        verdicts[model_type] = verdict(model_type, args.attention)
        print(f"{model_type}: {verdicts[model_type]}", file=sys.stderr, flush=True)
    print(text := table(verdicts))
    if any(result.startswith(FAILED) for result in verdicts.values()):
        sys.exit(1)
    if args.write:
        page = PAGE.read_text("utf-8")
        PAGE.write_text(re.sub(r"\| With transformers .*\n(\|.*\n)+", text, page), "utf-8")


if __name__ == "__main__":
    main()
