"""Finding code that a user has put into a model: hooks, wrappers and replaced functions.

Such code can change the keys in ways that no weight or setting shows, and may depend on how tokens
are cut into chunks or packed into rows. Running it on a probe would miss a hook that acts at one
position, and would feed false data to one that records. So its presence is what counts.
"""

import site
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from functools import lru_cache, partial
from types import FunctionType, MethodType
from typing import Any

import torch

# Their hooks and wrappers place, shard, quantise or adapt a model, as its weights and settings say.
_KNOWN = {"torch", "transformers", "kernels", "accelerate", "peft", "compressed_tensors"}
_KNOWN |= {"bitsandbytes", "torchao", "kvstream_torch"}
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))


def why_altered(model: Any, trust_hooks: bool = False) -> str | None:
    """The first such code, in words. With `trust_hooks` the caller says that it only watches."""
    return None if trust_hooks else next(_alterations(model), None)


def warn_altered(reason: str) -> None:
    warnings.warn(
        f"{reason}, so each prompt is read afresh and in one call, and none is kept; if that code "
        "only watches, pass trust_hooks=True",
        stacklevel=3,
    )


def is_users_own(kind: type) -> bool:
    """Whether a class comes from a script or a notebook, and not from an installed package."""
    return _is_users_module(kind.__module__)


def _alterations(model: Any) -> Iterator[str]:
    everywhere = torch.nn.modules.module
    hooks = (
        *everywhere._global_forward_pre_hooks.values(),
        *everywhere._global_forward_hooks.values(),
    )
    if not all(map(_is_known, hooks)):
        yield "a global forward hook is registered"
    kinds: set[type] = set()
    for name, module in model.named_modules():
        own, kind, name = vars(module), module.__class__, name or "the model"
        hooks = *own["_forward_pre_hooks"].values(), *own["_forward_hooks"].values()
        if "_hf_hook" in own:
            hooks += tuple(getattr(own["_hf_hook"], "hooks", [own["_hf_hook"]]))
        if hooks and not all(map(_is_known, hooks)):
            yield f"{name} has a forward hook"
        if "forward" in own and not _is_own_forward(own["forward"], module, model):
            yield f"the forward of {name} has been replaced"
        if kind not in kinds:
            kinds.add(kind)
            if not _is_class_forward(getattr(kind, "forward", None), kind):
                yield f"{kind.__name__}.forward has been replaced"
            if _is_intruder(module, model):
                yield f"{name} is a {kind.__name__}, which is no part of the model's code"
    for source in {kind.__module__ for kind in kinds}:
        if source.startswith("transformers.models."):
            for name, value in vars(sys.modules[source]).items():
                if type(value) is FunctionType and _is_users_module(_source(value)):
                    yield f"{source}.{name} has been replaced"


def _is_intruder(module: Any, model: Any) -> bool:
    """A quantiser's layer is installed, and replaces a layer of torch's. Steering wraps one of the
    model's, or is written on the spot."""
    kind = type(module)
    if (package := _package(kind.__module__)) in _KNOWN or package == "transformers_modules":
        return False
    if package == _package(type(model).__module__):
        return False
    parts = (type(part).__module__ for part in module.children())
    return is_users_own(kind) or any(part.startswith("transformers.models.") for part in parts)


def _is_own_forward(forward: Any, module: Any, model: Any) -> bool:
    """Whether what a module has in place of its class's `forward` comes to the same."""
    layers = list(_layers(forward))
    compiled = module._modules.get("_orig_mod", module)  # inside torch.compile's wrapper
    if any(isinstance(each, MethodType) and each.__self__ is not compiled for each in layers):
        return False
    is_kernelized = getattr(model, "use_kernels", False) and hasattr(module, "kernel_layer_name")
    if is_kernelized and _name(layers[-1]).endswith(".forward"):  # by transformers, from the hub
        return True
    return _are_stock(layers, type(module))


@lru_cache(maxsize=1024)
def _is_class_forward(forward: Any, kind: type) -> bool:
    is_absent = forward in (None, torch.nn.Module.forward)  # a container, or TorchScript
    return is_absent or _are_stock(list(_layers(forward)), kind)


def _are_stock(layers: list[Any], kind: type) -> bool:
    """Whether these are known wrappers, around the class's own function or a known stand-in."""
    *wrappers, inner = (each for each in layers if not isinstance(each, partial | MethodType))
    makers = {_package(base.__module__) for base in kind.__mro__ if not is_users_own(base)}
    if not all(_package(_source(each)) in _KNOWN | makers for each in wrappers):
        return False
    if not isinstance(inner, FunctionType):
        return False
    source, name = _source(inner), _name(inner)
    holder = name.rpartition(".")[0]
    if any((base.__module__, base.__qualname__) == (source, holder) for base in kind.__mro__):
        return True
    is_anothers_method = holder and not holder.endswith("<locals>")
    return _package(source) in (_KNOWN | makers) - {"torch"} and not is_anothers_method


def _is_known(hook: Any) -> bool:
    code = (each for each in _layers(hook) if not isinstance(each, partial | MethodType))
    return all(_package(_source(each)) in _KNOWN for each in code)


def _layers(function: Any) -> Iterator[Any]:
    """A callable and what it wraps, from the outside in."""
    while function is not None:
        yield function
        if isinstance(function, MethodType):
            function = function.__func__
        elif isinstance(function, partial):
            if hasattr(function, "__wrapped__"):  # as accelerate's: it calls both
                yield from _layers(function.func)
            function = getattr(function, "__wrapped__", function.func)
        else:
            function = getattr(function, "__dict__", {}).get("__wrapped__")


def _source(code: Any) -> str:
    """The module that a callable was written in. `functools.wraps` forges `__module__`."""
    if isinstance(code, FunctionType):
        return str(code.__globals__.get("__name__"))
    return type(code).__module__


def _name(code: Any) -> str:
    return code.__code__.co_qualname if isinstance(code, FunctionType) else ""


def _package(source: str) -> str:
    return source.partition(".")[0]


@lru_cache(maxsize=1024)
def _is_users_module(source: str) -> bool:
    if _package(source) in _KNOWN or _package(source) in sys.stdlib_module_names:
        return False
    path = getattr(sys.modules.get(source), "__file__", None) or ""
    return source == "__main__" or not path.startswith(_INSTALLED)
