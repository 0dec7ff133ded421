"""The chunk size at which a dense cache reads a prompt fastest, found on one layer."""

from contextlib import suppress
from typing import Any

from ..._hf.support import text_config
from ..shapes import ModelShape
from .entrants import Entrant
from .model import layer_heads, random_model, random_tokens
from .peer import PeerDecoder
from .timing import CANNOT_RUN, SkippedError, check_room, timed

_CHUNKS = (256, 1024, 4096, 16384)  # and the whole prompt
_PATIENCE = 1.0  # seconds, within which a trial is repeated
_TRIALS = 3


def best_chunk(model: Any, static: bool, context: int) -> int:
    """A chunk's time grows linearly with its past, so the one in the middle stands for all."""
    shape = _one_layer(model)
    layer = random_model(shape, model.dtype, model.device)
    kind = "static" if static else "dynamic"
    entrant = Entrant(kind, kind)

    def trial(chunk: int) -> float:
        activations = 3 * shape.intermediate_size + 8 * shape.hidden_size
        check_room(chunk * activations * model.dtype.itemsize, model.device)
        decoder, tokens = (
            PeerDecoder(layer, entrant, context + 1, chunk),
            random_tokens(layer, chunk),
        )
        if past := (context - chunk) // 2:
            decoder.fill(past)
        return timed(lambda: decoder.read(tokens), model.device)

    per_token = {}
    for chunk in [size for size in _CHUNKS if 4 * size <= context] + [context]:
        with suppress(*CANNOT_RUN):
            seconds = [trial(chunk)]
            while len(seconds) < _TRIALS and sum(seconds) < _PATIENCE:
                seconds.append(trial(chunk))
            per_token[chunk] = min(seconds) / chunk
    if not per_token:
        raise SkippedError("one layer does not fit at any chunk size")
    return min(per_token, key=per_token.__getitem__)


def _one_layer(model: Any) -> ModelShape:
    config, (kv_heads, head_dim) = text_config(model), max(layer_heads(model))
    width = getattr(config, "intermediate_size", None)
    return ModelShape(
        num_hidden_layers=1,
        hidden_size=config.hidden_size,
        intermediate_size=width if isinstance(width, int) else 4 * config.hidden_size,
        num_attention_heads=config.num_attention_heads,
        num_key_value_heads=kv_heads,
        head_dim=head_dim,
        vocab_size=256,
        tie_word_embeddings=True,
    )
