"""What a module holds beside its checkpoint's tensors: plain attributes, and derived tensors.

A router's `top_k` or an embedding's scale shapes the keys as a weight does.
"""

import math
import re
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils._pytree import tree_leaves

from .altered import is_users_own

# Names of a config's settings, or of a module's, that change no key or value. The dtype is
# compared apart.
IDLE = re.compile(
    r"^(_|output_|return_dict|is_decoder|use_cache|cache_implementation|chunk_size_feed_forward)"
    r"|^(architectures|auto_map|transformers|(torch_)?dtype|quantization_config|tie_word)"
    r"|^(id2label|label2id|num_labels|problem_type|task_specific_params|unsloth)"
    r"|(bos|eos|pad|sep)_token_id|dropout|pdrop|initializer|loss|checkpointing"
)
# Those that say how the model was loaded, or that a forward pass writes.
_INCIDENTAL = re.compile(
    r"^(training|name_or_path|padding_idx|rope_deltas)$|max_(seq|pos)|cache|inv_freq|device|warn"
    r"|implementation|sdpa|flash|kernel(s|ized)|fast_path|compile|quantiz|[48]bit|peft"
)
_RANDOM = re.compile(r"dropout|pdrop|layerdrop|drop_p|jitter|noise")
_FOLD = 1021  # a prime, so that no pattern in a table lines up with the fold


@cache
def counts(name: str) -> bool:
    return not (IDLE.search(name) or _INCIDENTAL.search(name))


def is_model_code(module: Any, model: Any) -> bool:
    """Layers from quantisers and adapters note their own progress in plain attributes."""
    kind = type(module)
    is_transformers = kind.__module__.startswith(
        ("transformers.models", "transformers.activations")
    )
    return is_transformers or kind.__module__ == type(model).__module__ or is_users_own(kind)


def plain_attributes(module: Any) -> Iterator[tuple[str, Any]]:
    for name, value in vars(module).items():
        if not counts(name):
            continue
        if _is_plain(value):
            yield name, value
        elif isinstance(value, list | tuple) and all(map(_is_plain, value)):
            yield name, list(value)
        elif type(value) is Tensor and value.dim():  # `derived_tensors` has its values
            yield name, list(value.shape)
        elif "act" in name and hasattr(value, "__qualname__"):  # an activation function
            yield name, value.__qualname__


def derived_tensors(module: Any, model: Any) -> Iterator[tuple[str, Tensor]]:
    """Non-persistent buffers, and tensors in plain attributes, by kind of module and name."""
    own, kind = vars(module), type(module)
    if not (kind.__module__.startswith("torch.nn.") or is_model_code(module, model)):
        return
    held = {name: own["_buffers"].get(name) for name in sorted(own["_non_persistent_buffers_set"])}
    for name, value in (held | own).items():
        if isinstance(value, Tensor | list | tuple | dict) and counts(name):
            for tensor in tree_leaves(value):
                if type(tensor) is Tensor and not tensor.is_meta:
                    yield f"{kind.__name__}.{name}", tensor


def is_random(module: Any) -> bool:
    """Whether it is in train mode, with dropout or noise."""
    own = vars(module)
    if not own["training"]:
        return False
    if "Dropout" in type(module).__name__ and own.get("p"):
        return True
    return any(type(v) is float and v > 0 and _RANDOM.search(name) for name, v in own.items())


def summary(buffer: Tensor) -> list[float]:
    """Its size and a weighted sum. A hash would not do: processors round a sine differently."""
    flat = (torch.view_as_real(buffer) if buffer.is_complex() else buffer).detach().flatten()
    flat = flat.cpu().float().nan_to_num()
    columns = pad(flat, (0, -len(flat) % _FOLD)).view(-1, _FOLD).sum(0, dtype=torch.float64)
    weighted = columns @ torch.arange(_FOLD, dtype=torch.float64, device="cpu").cos()
    return [float(flat.abs().sum(dtype=torch.float64)), float(weighted)]


def same_summaries(saved: list[list[float]], ours: list[list[float]]) -> bool:
    return len(saved) == len(ours) and all(
        math.isclose(a, b, abs_tol=1e-6 * theirs[0])
        for theirs, mine in zip(saved, ours, strict=True)
        for a, b in zip(theirs, mine, strict=True)
    )


def _is_plain(value: Any) -> bool:
    return value is None or type(value) in (bool, int, float, str)
