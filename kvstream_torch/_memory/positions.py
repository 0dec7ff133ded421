"""How long a sequence a model is made for, and how long a one it can run at all."""

import re
from typing import Any

from .._base.options import parse_number
from .._hf.support import text_config

_TABLE_OFFSETS = range(3)  # OPT's table has two rows more than it has positions


def trained_context(model: Any) -> int | None:
    """The tokens that the config vouches for, with the scaling that it asks for.

    People extend a model by adding YaRN to its config, and leave `max_position_embeddings` alone.
    Llama 3's and LongRoPE's factors are no multiples of a length, so they do not count.
    """
    config = text_config(model)
    if not (stated := getattr(config, "max_position_embeddings", None)):
        return None
    rope = getattr(config, "rope_parameters", None) or {}
    rotations = [each for each in rope.values() if isinstance(each, dict)] or [rope]
    return max(stated, *(_scaled_context(rotation, stated) for rotation in rotations))


def _scaled_context(rope: dict[str, Any], stated: int) -> int:
    original = rope.get("original_max_position_embeddings")
    # Under linear scaling, some configs state the length before it and some the length after.
    unscaled = {"yarn": original or stated, "dynamic": stated, "linear": original or 0}
    factor = parse_number("the config's RoPE factor", rope.get("factor") or 1, 0, 1e9)
    return int(unscaled.get(rope.get("rope_type", ""), 0) * factor)


def most_positions(model: Any) -> int | None:
    """Where a table with a row for each position ends, as in GPT-2. None if there is no table."""
    if not (stated := getattr(text_config(model), "max_position_embeddings", None)):
        return None
    decoder = model.get_decoder()
    for name, tensor in (*decoder.named_parameters(), *decoder.named_buffers()):
        is_table = tensor.dim() == 2 and re.search(r"position|pos_|wpe", name)
        if is_table and len(tensor) - stated in _TABLE_OFFSETS:
            return int(stated)
    return None
