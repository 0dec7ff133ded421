"""A digest of each of a model's tensors, at the speed of the memory that holds them."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

_FOLD_WORDS = 1021  # a prime, so that no pattern in a matrix lines up with the fold
_CACHED_ROWS = 512  # of the fold: 4 MB, which a CPU's second sum finds in its cache


def plain_parts(value: Any) -> Iterator[Tensor]:
    """The ordinary tensors inside a quantised, sharded or packed one."""
    if isinstance(value, tuple | list):
        for part in value:
            yield from plain_parts(part)
    elif is_traceable_wrapper_subclass(value):
        yield from plain_parts([getattr(value, name) for name in value.__tensor_flatten__()[0]])
    elif isinstance(value, Tensor) and value.numel():
        yield value.dequantize() if value.is_quantized else value


@torch.no_grad()
def digests(values: Iterable[Any]) -> list[str]:
    """Each covers every byte. The device folds them into rows and sums each row and each column,
    and only those sums are hashed. It is waited for once."""
    hashes = []
    parts: dict[torch.device, list[tuple[Any, str, Tensor]]] = defaultdict(list)
    for value in values:
        hashes.append(hashed := hashlib.sha256())
        for part in plain_parts(value):
            sums = torch.empty(0, dtype=torch.uint8, device="cpu") if part.is_meta else _sums(part)
            parts[sums.device].append((hashed, f"{part.dtype}{tuple(part.shape)}", sums))
    for alike in parts.values():
        fetched = torch.cat([sums for *_, sums in alike]).cpu().numpy()
        for hashed, kind, sums in alike:
            hashed.update(kind.encode())
            hashed.update(fetched[: len(sums)].data)
            fetched = fetched[len(sums) :]
    return [hashed.hexdigest() for hashed in hashes]


def _sums(part: Tensor) -> Tensor:
    """As bytes: the columns' sums, the rows' sums, and what fills no row."""
    data = part.detach().contiguous().view(-1).view(torch.uint8)
    whole = len(data) - len(data) % (8 * _FOLD_WORDS)
    aligned = data[:whole].clone() if data.storage_offset() % 8 else data[:whole]
    words = aligned.view(torch.int64).view(-1, _FOLD_WORDS)
    blocks = words.split(_CACHED_ROWS) if words.is_cpu else [words]
    columns, rows = zip(*((block.sum(0), block.sum(1)) for block in blocks), strict=True)
    sums = torch.cat([sum(columns[1:], columns[0]), *rows])
    return torch.cat([sums.view(torch.uint8), data[whole:]])


def weight_digests(model: Any) -> dict[str, str]:
    """By name in the state dict. What accelerate has offloaded is read one tensor at a time."""
    weights = _state_dict(model)
    distinct = {id(value): (name, value) for name, value in weights.items()}  # some are tied
    found = digests(_stored(model, name, value) for name, value in distinct.values())
    by_object = dict(zip(distinct, found, strict=True))
    return {name: by_object[id(value)] for name, value in weights.items()}


def _state_dict(model: Any) -> dict[str, Any]:
    """On some CPUs bitsandbytes repacks a 4-bit layer in its first call, and `state_dict` would
    unpack it in place, with its scales out of order. So such a layer is read as it runs."""
    with ExitStack() as shields:
        for layer in filter(_repacks, model.modules()):
            if not _is_repacked(layer):
                zeros = torch.zeros(1, layer.in_features, dtype=model.dtype, device="cpu")
                type(layer).forward(layer, zeros)  # past any hook
            if _is_repacked(layer):
                vars(layer)["_save_to_state_dict"] = partial(_list_repacked, layer)
                shields.callback(vars(layer).pop, "_save_to_state_dict", None)
        return dict(model.state_dict(keep_vars=True))


def _repacks(layer: Any) -> bool:
    return bool(vars(layer).get("support_avx512bf16_for_cpu")) and layer.weight.is_cpu


def _is_repacked(layer: Any) -> bool:
    return getattr(layer.weight.quant_state, "packing_format_for_cpu", False)


def _list_repacked(layer: Any, weights: dict[str, Any], prefix: str, keep_vars: bool) -> None:
    torch.nn.Module._save_to_state_dict(layer, weights, prefix, keep_vars)
    state = layer.weight.quant_state
    weights[f"{prefix}weight.absmax"] = state.absmax, state.code


def _stored(model: Any, name: str, value: Any) -> Any:
    if isinstance(value, Tensor) and value.is_meta:
        path = name.split(".")
        for depth in reversed(range(len(path))):
            hook = getattr(model.get_submodule(".".join(path[:depth])), "_hf_hook", None)
            for part in getattr(hook, "hooks", [hook]):
                if (held := getattr(part, "weights_map", None)) is not None:
                    return held[".".join(path[depth:])]
    return value
