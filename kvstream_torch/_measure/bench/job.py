"""The whole job: read a document, then answer."""

import gc
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

import torch

from ..._hf.support import text_config
from ..peak import Peak
from .attention import RandomLayer
from .chunks import best_chunk
from .entrants import OURS, Entrant, forget_graphs
from .model import layer_heads
from .ours import EngineDecoder
from .subject import TimedModel
from .timing import CANNOT_RUN, WARM_UP, reason, take_turns, timed

_QUESTION = "\n\nQuestion: What is the text above about?\nAnswer:"
_WARM_CHUNK = 1024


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
    subject = TimedModel(model)
    best: dict[str, JobResult] = {}
    for left in reversed(range(rounds)):
        for entrant in entrants:
            before, size = best.get(entrant.name), chunk if entrant.kind == OURS else None
            try:
                job = _run(subject, entrant, prompt, tokens, before.chunk if before else size)
            except CANNOT_RUN as error:
                job = JobResult(entrant.name, len(prompt), skipped=reason(error))
            best[entrant.name] = min(job, before or job, key=lambda j: j.first_token_s or torch.inf)
            if not left:
                yield best[entrant.name]


@torch.inference_mode()
def _run(
    subject: TimedModel, entrant: Entrant, prompt: list[int], tokens: int, chunk: int | None
) -> JobResult:
    untimed = WARM_UP * entrant.compiled  # these compile, which a user pays for once
    model, device, room = subject.model, subject.device, len(prompt) + untimed + tokens
    subject.check_context(room)
    forget_graphs([entrant])
    subject.warm_up(entrant)
    if entrant.kind == OURS:
        _load_kernels(model, entrant, len(prompt))
    else:
        chunk = chunk or best_chunk(model, entrant.kind == "static", len(prompt))
    empty = subject.empty(entrant.floor, untimed + tokens)
    gc.collect()

    peak, decoder = Peak(device), subject.decoder(entrant, room, chunk)
    first = timed(lambda: decoder.read(prompt), device)
    seconds = take_turns({"full": decoder.step, "empty": empty}, untimed + tokens, device)
    later, floor = seconds["full"][untimed:], seconds["empty"][untimed:]
    usage = decoder.usage()
    return JobResult(
        cache=entrant.name,
        context=len(prompt),
        chunk=min(decoder.chunk, len(prompt)),
        first_token_s=first,
        ms_per_token=1000 * median(later),
        empty_ms=1000 * median(floor),
        total_s=first + sum(later),
        peak_host_bytes=peak.host_bytes(),
        peak_device_bytes=peak.device_bytes(),
        prefill_cells=decoder.prefill_cells() if isinstance(decoder, EngineDecoder) else None,
        cells=usage.cells,
        hit_rate=usage.hit_rate,
        token_ids=decoder.answer[: 1 + tokens],
    )


def _load_kernels(model: Any, entrant: Entrant, context: int) -> None:
    """Some run only after a long past, and one layer can have that at once."""
    query_heads = text_config(model).num_attention_heads
    for heads, head_dim in set(layer_heads(model)):
        layer = RandomLayer(heads, query_heads // heads, head_dim, model.dtype, model.device)
        options = replace(entrant.options, selector=entrant.options.selector or "sketch")
        stream = layer.stream(
            options, min(context, 4 * options.limit or _WARM_CHUNK), _WARM_CHUNK + 1
        )
        stream(*layer.qkv(min(context, _WARM_CHUNK)))
        stream(*layer.qkv(1))
