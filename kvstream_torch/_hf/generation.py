"""What `generate` must do differently, or refuse, when it is given a StreamingCache."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import GenerationMixin

from .._stream.prefill.ending import reading_until
from .feeding import CACHE_KEYWORDS, cache_keyword
from .layered import LayeredCache
from .rotary import rotating_as
from .support import offset_holder, refusal

# Phi-3 and prefix tuning swap the cache out of a step's inputs. Ours also travels under this name.
SPARE = "kvstream_cache"
# transformers 5.17 feeds a chunked prompt from its start, whatever the cache holds. The release
# that mended this has the method named here.
_CHUNKS_RESUME = hasattr(GenerationMixin, "_maybe_prepare_encoder_kwargs_for_generation")


def begin(cache: LayeredCache, model: Any) -> None:
    """Runs before `generate` reads the cache's length, or works out positions."""
    cache._check_whole()
    if cache._has_offsets and (holder := offset_holder(model)) is not None:
        holder.rope_deltas = cache._history.offset


def prefill(
    cache: LayeredCache,
    own: Callable[[], Any],
    model: Any,
    ids: Tensor,
    config: Any,
    inputs: dict[str, Any],
) -> Any:
    """Runs `own`, transformers' prefill. `inputs` is what every later step is made from too."""
    if not inputs.get("use_cache", True) and config.max_length > ids.shape[1] + 1:
        reason = "with use_cache=False, generate feeds the whole sequence again at every step"
        raise refusal(cache._passes.model_type, reason, "pass use_cache=True")
    mask, held = inputs.get("attention_mask"), cache._length
    # transformers drops a mask of ones, and remembers its length.
    masked = getattr(config, "_mask_length", 0) if mask is None else mask.shape[1]
    total = masked or held + ids.shape[1]
    if held and total == ids.shape[1]:  # otherwise only the new tokens were passed, or embeddings
        _check_continues(cache, ids)
        if held <= _restarts_past(model) < total:
            cache._restart()
    if cache._length and config.prefill_chunk_size and not _CHUNKS_RESUME:
        raise ValueError(
            "with prefill_chunk_size, this release of transformers feeds the prompt from its "
            "start again, though the cache holds part of it; leave prefill_chunk_size out, or "
            "upgrade transformers"
        )
    if _restarts_past(model) or "prepare_inputs_for_generation" in vars(model):
        inputs[SPARE] = cache
    if cache.is_compileable and model._valid_auto_compile_criteria(inputs, config):
        # Nothing can grow within a graph. torch.compile captures a new one after a growth.
        needed = total + config.max_length - ids.shape[1]
        cache.reserve(needed, recapture=needed > cache._passes.reserved)

    start, chunked = cache._length, cache._switches and config.prefill_chunk_size
    rotated = total if chunked else 0
    if chunked and (positions := inputs.get("position_ids")) is not None:
        rotated = int(positions.max()) + 1  # without padding
    try:
        cache._passes.prompting = True
        with rotating_as(model, rotated), reading_until(total):
            outputs = own()
    finally:
        cache._passes.prompting = False
    if cache._has_offsets and (holder := offset_holder(model)) is not None:
        cache._history.record_offset(start, holder.rope_deltas)
    return outputs


def check_speculation(cache: LayeredCache, model: Any, config: Any) -> None:
    if cache._length:
        raise ValueError(
            "speculative decoding feeds the whole prompt again, though the cache holds "
            f"{cache._length} tokens; call cache.reset() first, or decode without drafts"
        )
    if 0 < _restarts_past(model) < config.max_length:
        reason = f"it drops its cache past {_restarts_past(model)} tokens"
        raise refusal(cache._passes.model_type, reason, "decode without drafts")


def step_inputs(own: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """Where Phi-3 drops the cache to read everything under its long rotation, empties ours."""
    cache = kwargs.pop(SPARE, None)
    if cache is None:
        return own(model, *args, **kwargs)
    if kwargs.get(keyword := cache_keyword(model)) is None:
        ids, positions = args[0] if args else kwargs["input_ids"], kwargs.get("position_ids")
        if cache._length and positions is not None and positions.shape[-1] > ids.shape[1]:
            reason = f"it reads the whole sequence again past {_restarts_past(model)} tokens"
            raise refusal(cache._passes.model_type, reason, "pass generate all of the ids")
        cache._restart()
        kwargs |= {keyword: cache, "next_sequence_length": None}
    inputs = own(model, *args, **kwargs)
    if not cache._length and "prepare_inputs_for_generation" in vars(model):
        inputs[SPARE] = cache  # prefix tuning makes its swap after this
    return inputs


def keep_ours(kwargs: dict[str, Any]) -> None:
    """If a forward call was given another cache in place of ours, moves its contents to ours."""
    cache = kwargs.pop(SPARE)
    for keyword in CACHE_KEYWORDS:
        if (other := kwargs.get(keyword)) is not None and other is not cache:
            for index, layer in enumerate(other.layers):
                if layer.keys is not None:
                    cache.update(layer.keys, layer.values, index)
            kwargs[keyword] = cache


def _restarts_past(model: Any) -> int:
    """The length past which this model's `generate` drops its cache, or 0."""
    own = type(model).prepare_inputs_for_generation
    overrides = own is not GenerationMixin.prepare_inputs_for_generation
    return getattr(model.config, "original_max_position_embeddings", 0) if overrides else 0


def _check_continues(cache: LayeredCache, ids: Tensor) -> None:
    """`generate` skips as many tokens as the cache holds, without looking at them."""
    if not cache._holds_all_state:  # then it does not count them either, with any cache
        return
    held, history = cache._length, cache._history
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
