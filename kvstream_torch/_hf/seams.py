"""Every place where kvstream reaches into transformers.

A few methods are wrapped on their classes, once in a process. Each wrapper looks for our cache, a
Handle or one of our marks among its arguments, and otherwise steps aside. So a model pickles,
copies and runs other caches as it always did, in any thread. The one thing that a cache writes on
a model is `rope_deltas`, which Qwen-VL and its like keep there themselves.
"""

from collections.abc import Callable, Iterable
from functools import partial, wraps
from typing import Any

from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    GenerationMixin,
    PreTrainedModel,
)

from . import delta_rule, generation
from .attention import attend
from .contents import is_ours
from .forward import run_pass
from .latent import expand_unless_ours
from .masks import make_mask
from .rotary import call_rotary, rotary_classes
from .support import latent_modules
from .traits import CACHE_KEYWORDS, files_defining, keyword_of

Method = Callable[..., Any]


def install(model: Any) -> None:
    _wrap(AttentionInterface, "get_interface", partial(_lookup, attend))
    _wrap(AttentionMaskInterface, "__getitem__", partial(_lookup, make_mask))
    _wrap(GenerationMixin, "_prepare_generation_config", _configure)
    _wrap(GenerationMixin, "_prefill", _prefill)
    _wrap(GenerationMixin, "_assisted_decoding", _speculate)
    _wrap(GenerationMixin, "prepare_inputs_for_generation", generation.step_inputs)
    for kind in {type(part) for part in model.modules() if isinstance(part, PreTrainedModel)}:
        if keyword := keyword_of(kind):
            forward = partial(_forward, keyword)
            _wrap(kind, "forward", forward)
            if not issubclass(kind, GenerationMixin):
                # accelerate and torch.compile may hold a `forward` from before it was wrapped.
                _wrap(kind, "__call__", forward)
    for module in latent_modules(model).values():
        _wrap(type(module), "expand_kv", expand_unless_ours)
    for file in files_defining(delta_rule.STEP, model):
        _wrap(file, delta_rule.STEP, delta_rule.step_in_place)
    install_rotary(model)


def install_rotary(model: Any) -> None:
    for kind in rotary_classes(model):
        _wrap(kind, "__call__", call_rotary)


def install_driving(model: Any) -> None:
    """Lets a cache's driver make the calls that `generate` makes of this model."""
    _wrap(type(model), "__call__", _drive)
    _wrap(GenerationMixin, "_sample", _sample)


def _wrap(kind: object, name: str, around: Method) -> None:
    """Makes the method call `around(own, self, ...)`."""
    own = getattr(kind, name)
    if hasattr(own, "wrapped_by_kvstream"):
        return

    @wraps(own)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(own, *args, **kwargs)

    wrapper.wrapped_by_kvstream = True  # type: ignore[attr-defined]
    setattr(kind, name, wrapper)


def _lookup(before: Method, own: Method, /, *args: Any, **kwargs: Any) -> Method:
    return partial(before, own(*args, **kwargs))


def _forward(keyword: str, own: Method, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if generation.BACKUP_KEYWORD in kwargs:
        generation.keep_ours(kwargs)
    cache = _named(kwargs, keyword)
    cache = _ours(args) if cache is None else cache
    if cache is None or cache.contents.passes.current is not None:
        return own(model, *args, **kwargs)
    return run_pass(cache.contents, own, model, args, kwargs)


def _drive(own: Method, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    cache = None if args else _ours(kwargs.get(name) for name in CACHE_KEYWORDS)
    if cache is None or (driver := cache.contents.driver) is None:
        return own(model, *args, **kwargs)
    return driver(partial(own, model), kwargs)


def _sample(own: Method, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Greedy and sampled decoding: the one loop that only ever adds a token to each row."""
    cache = _ours(kwargs.values())
    if cache is not None and cache.contents.driver is not None:
        cache.contents.driver.expect_steps(kwargs["generation_config"].max_length)
    return own(model, *args, **kwargs)


def _configure(own: Method, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (cache := _ours(kwargs.values())) is not None:
        _named(kwargs, cache.contents.traits.cache_keyword)
        generation.begin(cache.contents, model)
    return own(model, *args, **kwargs)


def _prefill(
    own: Method,
    model: Any,
    input_ids: Any,
    generation_config: Any,
    model_kwargs: dict[str, Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    def run(*given: Any) -> Any:
        return own(model, *given, *args, **kwargs)

    given, cache = (input_ids, generation_config, model_kwargs), _ours(model_kwargs.values())
    return run(*given) if cache is None else generation.prefill(cache, run, model, *given)


def _speculate(own: Method, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (cache := _ours(kwargs.values())) is not None:
        generation.check_speculation(cache.contents, kwargs["generation_config"])
    return own(model, *args, **kwargs)


def _ours(values: Iterable[Any]) -> Any:
    for value in values:
        if is_ours(value):
            return value
    return None


def _named(kwargs: dict[str, Any], keyword: str) -> Any:
    """Our cache under any of its names, moved to the one that the model takes."""
    for name in CACHE_KEYWORDS:
        if is_ours(cache := kwargs.get(name)):
            kwargs[keyword] = kwargs.pop(name)
            return cache
    return None
