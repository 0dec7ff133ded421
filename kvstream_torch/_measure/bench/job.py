"""The whole job: read a document, then answer."""

import gc
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

import torch

from ..._hf.feeding import default_chunk
from ..._hf.support import text_config
from ..cells import prefilled_cells
from ..peak import Peak
from .attention import RandomLayer
from .chunks import best_chunk
from .decoder import TimedModel, layer_heads
from .entrants import OURS, Entrant, forget_graphs
from .model import check_context, warm_up
from .timing import CANNOT_RUN, WARM_UP, reason, take_turns, timed

_QUESTION = "\n\nQuestion: What is the text above about?\nAnswer:"


@dataclass(frozen=True)
class JobResult:
    cache: str
    context: int  # the prompt's tokens
    chunk: int | None = None
    first_token_s: float | None = None
    ms_per_token: float | None = None  # the median of the later ones
    empty_ms: float | None = None  # with no context, in turns with those
    total_s: float | None = None
    peak_host_bytes: int | None = None  # above the weights
    peak_device_bytes: int | None = None  # the same, on a GPU
    prefill_cells: float | None = None  # the mean that a query attended to
    cells: float | None = None  # the same, in decoding
    hit_rate: float | None = None
    token_ids: list[int] | None = None  # the answer
    skipped: str | None = None


def asking_about(document: list[int], tokenizer: Any, context: int) -> list[int]:
    """A prompt of `context` tokens: the start of the document, and a question."""
    question = tokenizer.encode(_QUESTION, add_special_tokens=False)
    return (document[: max(context - len(question), 0)] + question)[-context:]


def run_jobs(
    model: Any,
    entrants: Sequence[Entrant],
    prompt: list[int],
    tokens: int,
    rounds: int = 1,
    chunk: int | None = None,
) -> Iterator[JobResult]:
    """Each cache's result as it is ready: `tokens` after the first, one whole job at a time.

    With several `rounds` the caches take turns, and each gives its round with the soonest first
    token. `chunk` is ours; each peer gets its own best.
    """
    best: dict[Entrant, JobResult] = {}
    for left in reversed(range(rounds)):
        for entrant in entrants:
            before = best.get(entrant)
            size = chunk or default_chunk(model.device) if entrant.kind == OURS else None
            try:
                job = _run(model, entrant, prompt, tokens, before.chunk if before else size)
            except CANNOT_RUN as error:
                job = JobResult(entrant.name, len(prompt), skipped=reason(error))
            best[entrant] = min(job, before or job, key=lambda j: j.first_token_s or torch.inf)
            if not left:
                yield best[entrant]


@torch.inference_mode()
def _run(
    model: Any, entrant: Entrant, prompt: list[int], tokens: int, chunk: int | None
) -> JobResult:
    untimed = WARM_UP * entrant.compiled  # these compile, which a user pays for once
    device, room = model.device, len(prompt) + untimed + tokens
    check_context(model, room)
    forget_graphs([entrant])
    warm_up(model, entrant)
    size = min(chunk or best_chunk(model, entrant.kind == "static", len(prompt)), len(prompt))
    if entrant.kind == OURS:
        _load_kernels(model, entrant, len(prompt), size)
    empty = TimedModel.empty(model, entrant.compiled, untimed + tokens)
    gc.collect()

    peak, decoder = Peak(device), TimedModel(model, entrant, room)
    first = timed(lambda: decoder.read(prompt, size), device)
    answer = [decoder.token]

    def step() -> None:
        decoder.step()
        answer.append(decoder.token)

    seconds = take_turns({"full": step, "empty": empty.step}, untimed + tokens, device)
    later, floor = seconds["full"][untimed:], seconds["empty"][untimed:]
    job = JobResult(
        cache=entrant.name,
        context=len(prompt),
        chunk=size,
        first_token_s=first,
        ms_per_token=1000 * median(later),
        empty_ms=1000 * median(floor),
        total_s=first + sum(later),
        peak_host_bytes=peak.host_bytes(),
        peak_device_bytes=peak.device_bytes(),
        token_ids=torch.cat(answer).flatten().tolist()[: 1 + tokens],
    )
    if entrant.kind != OURS:
        return job
    usage, cells = decoder.usage(), prefilled_cells(decoder.cache.streams.values())
    return replace(job, prefill_cells=cells, cells=usage.cells, hit_rate=usage.hit_rate)


def _load_kernels(model: Any, entrant: Entrant, context: int, chunk: int) -> None:
    """Some run only after a long past, and one layer can have that at once."""
    query_heads = text_config(model).num_attention_heads
    for heads, head_dim in set(layer_heads(model)):
        layer = RandomLayer(heads, query_heads // heads, head_dim, model.dtype, model.device)
        options = replace(entrant.options, selector=entrant.options.selector or "sketch")
        stream = layer.stream(options, min(context, 4 * options.limit or chunk), chunk + 1)
        stream(*layer.qkv(min(chunk, 1024)))
        stream(*layer.qkv(1))
