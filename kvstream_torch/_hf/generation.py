"""What `generate` must do differently, or refuse, when it is given a StreamingCache."""

from collections.abc import Callable
from copy import copy
from typing import Any

import transformers
from packaging.version import Version
from torch import Tensor

from .contents import Contents
from .forward import has_tensor
from .support import refusal
from .traits import CACHE_KEYWORDS, offset_holder

# Phi-3 and prefix tuning swap the cache out of a step's inputs. Ours also travels under this name.
BACKUP_KEYWORD = "kvstream_cache"
# Before this release, transformers feeds a chunked prompt from its start, whatever the cache holds.
_CHUNKS_RESUME = Version(transformers.__version__) >= Version("5.21")
_BY_POSITION = ("attention_mask", "position_ids")


def begin(contents: Contents, model: Any) -> None:
    """Runs before `generate` reads the cache's length, or works out positions."""
    if contents.checked_length():
        contents.origin.note_generation()
    if contents.traits.has_offsets and (holder := offset_holder(model)) is not None:
        holder.rope_deltas = contents.history.offset


def prefill(
    cache: Any,
    own: Callable[..., Any],
    model: Any,
    ids: Tensor,
    config: Any,
    inputs: dict[str, Any],
) -> Any:
    """Runs `own(ids, config, inputs)`, transformers' prefill. Every later step is made from
    `inputs` too."""
    contents, traits = cache.contents, cache.contents.traits
    if not inputs.get("use_cache", True) and config.max_length > ids.shape[1] + 1:
        reason = "with use_cache=False, generate feeds the whole sequence again at every step"
        raise refusal(traits.model_type, reason, "pass use_cache=True")
    held, total = contents.length, _prompt_end(contents, ids, config, inputs)
    if held and total == ids.shape[1]:  # otherwise only the new tokens were passed, or embeddings
        _check_continues(contents, ids)
        if held <= traits.restarts_past < total:
            contents.clear(keep_reserve=True)
    if traits.restarts_past or "prepare_inputs_for_generation" in vars(model):
        inputs[BACKUP_KEYWORD] = cache
    if cache.is_compileable and model._valid_auto_compile_criteria(inputs, config):
        # Nothing can grow within a graph. torch.compile captures a new one after a growth.
        needed = total + config.max_length - ids.shape[1]
        cache.reserve(needed, recapture=needed > contents.passes.reserved)

    start, rotated = contents.length, rotated_length(contents, inputs.get("position_ids"))
    try:
        contents.passes.prompting = True
        with contents.reading(total, rotated):
            if start and config.prefill_chunk_size and not _CHUNKS_RESUME:
                outputs = _resume_in_chunks(own, total - start, ids, config, inputs)
            else:
                outputs = own(ids, config, inputs)
    finally:
        contents.passes.prompting = False
    if traits.has_offsets and (holder := offset_holder(model)) is not None:
        contents.history.record_offset(start, holder.rope_deltas)
    return outputs


def _resume_in_chunks(
    own: Callable[..., Any], new: int, ids: Tensor, config: Any, inputs: dict[str, Any]
) -> Any:
    """Reads each chunk of the last `new` tokens as a prompt of its own. With other inputs, such as
    an image, it reads them all at once."""
    size, config = config.prefill_chunk_size, copy(config)
    config.prefill_chunk_size = None
    if any(has_tensor(value) for name, value in inputs.items() if name not in _BY_POSITION):
        return own(ids, config, inputs)
    config._mask_length = -1  # so that no chunk is taken for the whole prompt
    for start in range(-new, 0, size):
        end = min(start + size, 0) or None
        cut = {n: inputs[n][..., :end] for n in _BY_POSITION if inputs.get(n) is not None}
        outputs = own(ids[:, start:end], config, inputs | cut)
    return outputs


def check_speculation(contents: Contents, config: Any) -> None:
    traits = contents.traits
    if contents.length:
        raise ValueError(
            "speculative decoding feeds the whole prompt again, though the cache holds "
            f"{contents.length} tokens; call cache.reset() first, or decode without drafts"
        )
    if 0 < traits.restarts_past < config.max_length:
        reason = f"it drops its cache past {traits.restarts_past} tokens"
        raise refusal(traits.model_type, reason, "decode without drafts")


def step_inputs(own: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """Where Phi-3 drops the cache to read everything under its long rotation, empties ours."""
    cache = kwargs.pop(BACKUP_KEYWORD, None)
    if cache is None:
        return own(model, *args, **kwargs)
    contents, traits = cache.contents, cache.contents.traits
    if kwargs.get(keyword := traits.cache_keyword) is None:
        ids, positions = args[0] if args else kwargs["input_ids"], kwargs.get("position_ids")
        if contents.length and positions is not None and positions.shape[-1] > ids.shape[1]:
            reason = f"it reads the whole sequence again past {traits.restarts_past} tokens"
            raise refusal(traits.model_type, reason, "pass generate all of the ids")
        contents.clear(keep_reserve=True)
        kwargs |= {keyword: cache, "next_sequence_length": None}
    inputs = own(model, *args, **kwargs)
    if not contents.length and "prepare_inputs_for_generation" in vars(model):
        inputs[BACKUP_KEYWORD] = cache  # prefix tuning makes its swap after this
    return inputs


def keep_ours(kwargs: dict[str, Any]) -> None:
    """If a forward call was given another cache in place of ours, moves its contents to ours."""
    cache = kwargs.pop(BACKUP_KEYWORD)
    for keyword in CACHE_KEYWORDS:
        if (other := kwargs.get(keyword)) is not None and other is not cache:
            for index, layer in enumerate(other.layers):
                if layer.keys is not None:
                    cache.update(layer.keys, layer.values, index)
            kwargs[keyword] = cache


def rotated_length(contents: Contents, positions: Tensor | None) -> int | None:
    """A prompt's length without its padding, if its rotation depends on that."""
    matters = contents.traits.rotary_changes and positions is not None
    return int(positions.max()) + 1 if matters else None  # type: ignore[union-attr]


def _prompt_end(contents: Contents, ids: Tensor, config: Any, inputs: dict[str, Any]) -> int:
    """The mask's width tells a whole prompt from one of only the new tokens."""
    if (mask := inputs.get("attention_mask")) is not None:
        return int(mask.shape[1])
    if width := getattr(config, "_mask_length", None):  # transformers has dropped a mask of ones
        return int(width)
    if contents.length and "attention_mask" in contents.traits.arguments:
        raise RuntimeError(
            f"transformers {transformers.__version__} dropped the attention mask and did not set "
            "_mask_length, so kvstream cannot tell how much of the prompt is cached; upgrade "
            "kvstream-torch, or start from an empty cache"
        )
    embeddings = inputs.get("inputs_embeds")
    return contents.length + (ids if embeddings is None else embeddings).shape[1]


def _check_continues(contents: Contents, ids: Tensor) -> None:
    """`generate` skips as many tokens as the cache holds, without looking at them."""
    if (
        not contents.traits.cache_holds_all_state
    ):  # then it does not count them either, with any cache
        return
    held, history = contents.length, contents.history
    same = history.agreement(ids[:, :held]) if len(history.ids) in (1, len(ids)) else held
    if same < min(held, ids.shape[1]):
        problem = f"it differs at position {same} from the {held} tokens that the cache holds"
    elif ids.shape[1] <= held:
        problem = f"its {ids.shape[1]} tokens add none to the {held} that the cache holds"
    else:
        return
    raise ValueError(
        f"the prompt does not continue the cache: {problem}; call cache.keep_prefix(input_ids) "
        "first, or pass only the new tokens with an attention_mask that covers the cached ones too"
    )
