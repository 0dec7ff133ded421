"""What replaces `model.generate` while `enable` is on, and what it reads in the arguments."""

import inspect
import operator
from collections.abc import Callable
from functools import update_wrapper
from typing import Any

from torch import Tensor
from transformers import GenerationMixin

from .._hf.traits import CACHE_KEYWORDS


class EnabledGenerate:
    """A copy or a pickle of the model gets the plain `generate`."""

    def __init__(self, switch: Any, model: Any, run: Callable[..., Any]) -> None:
        """`run(plain_generate, kwargs)` serves each call that brings no cache of its own."""
        update_wrapper(self, model.generate, updated=())
        self.switch, self.model, self.is_on, self._run = switch, model, True, run
        self._plain, self._was_own = model.generate, "generate" in vars(model)
        self._positional = list(inspect.signature(GenerationMixin.generate).parameters)[1:]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        named = dict(**dict(zip(self._positional, args, strict=False)), **kwargs)
        if not self.is_on or _brings_own_cache(named):
            return self._plain(*args, **kwargs)
        return self._run(self._call_plain, named)

    def _call_plain(self, **kwargs: Any) -> Any:
        """A model's own `generate` may have another name for its first argument."""
        first = [] if (inputs := kwargs.pop("inputs", None)) is None else [inputs]
        return self._plain(*first, **kwargs)

    def remove(self) -> None:
        """If something has wrapped it since, it stays and passes every call on."""
        self.is_on = False
        if vars(self.model).get("generate") is self:
            del self.model.generate
            if self._was_own:
                self.model.generate = self._plain

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ([self._plain], 0)


def _brings_own_cache(kwargs: dict[str, Any]) -> bool:
    """The caller has chosen a cache, or none; or this model drafts for another, which has."""
    return (
        any(kwargs.get(name) is not None for name in (*CACHE_KEYWORDS, "cache_implementation"))
        or kwargs.get("use_cache") is False
        or bool(getattr(kwargs.get("generation_config"), "is_assistant", False))
    )


def with_a_cache(model: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """`enable` overrides what a checkpoint's generation config says about caches."""
    kwargs = {name: value for name, value in kwargs.items() if name not in CACHE_KEYWORDS}
    if setting(model, kwargs, "use_cache") is False:
        kwargs["use_cache"] = True
    if setting(model, kwargs, "cache_implementation") is not None:
        kwargs["cache_implementation"] = None
    return kwargs


def setting(model: Any, kwargs: dict[str, Any], name: str) -> Any:
    configs = (kwargs.get("generation_config"), model.generation_config)
    values = (kwargs.get(name), *(getattr(config, name, None) for config in configs))
    return next((value for value in values if value is not None), None)


def prompt_shape(kwargs: dict[str, Any]) -> tuple[int, int]:
    """Rows and tokens, or zeros where the caller gives no prompt."""
    given = (kwargs.get(name) for name in ("inputs_embeds", "inputs", "input_ids"))
    return next(
        ((len(x), x.shape[1]) for x in given if isinstance(x, Tensor) and x.dim() > 1), (0, 0)
    )
