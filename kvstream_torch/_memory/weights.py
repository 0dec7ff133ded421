"""The bytes of a model's weights: as they are held, or as transformers will load them."""

import json
import re
from functools import cached_property
from typing import Any

import torch
from transformers.quantizers import AutoHfQuantizer
from transformers.utils import is_kernels_available

# The rank of the weights that a method packs, where it does not pack both: 2 for linear layers,
# and 3 for experts.
_PACKED_RANK = {"bitsandbytes": 2, "mxfp4": 3}
_UNPACKED_LISTS = ("modules_to_not_convert", "llm_int8_skip_modules")


class Weights:
    """`bits` asks about another checkpoint of the model, with so many bits to a weight. `elsewhere`
    says that the model will run on a GPU that this machine does not have."""

    def __init__(self, model: Any, bits: int | None = None, elsewhere: bool = False) -> None:
        self._model, self._elsewhere = model, elsewhere
        self.loaded = not bits and not all(each.is_meta for each in model.parameters())
        stated = getattr(model.config, "quantization_config", None) or {}
        self._settings = stated if isinstance(stated, dict) else stated.to_dict()
        if bits:
            self._settings = {"bits": bits}
        self.method = self._settings.get("quant_method")
        self.expanded = bool(self.method) and not self.loaded and self._is_expanded()
        self.bits = None if self.expanded else _stated_bits(self._settings)

    def bytes(self, dtype: torch.dtype) -> int:
        if self.loaded:
            return self._held_bytes
        total, packed = self._parameters, sum(self._packed)
        scaled = packed * (2 * (self.bits or 0) + 1) // 16  # half a bit for scales
        return (total - packed) * dtype.itemsize + scaled

    def unpacking_bytes(self, dtype: torch.dtype) -> int:
        """To multiply many tokens, a quantised layer expands its matrix for a moment."""
        return self._widest_matrix * dtype.itemsize if self.bits else 0

    @cached_property
    def copied_bytes(self) -> int:
        """The linear layers in bfloat16, as the commands copy them to decode faster on a CPU."""
        plain = (each for each in self._model.modules() if type(each) is torch.nn.Linear)
        return 0 if self.bits else sum(2 * each.weight.numel() for each in plain)

    @cached_property
    def _held_bytes(self) -> int:
        return sum(map(_stored_bytes, (*self._model.parameters(), *self._model.buffers())))

    @cached_property
    def _parameters(self) -> int:
        return sum(each.numel() for each in self._model.parameters())

    @cached_property
    def _packed(self) -> list[int]:
        """The sizes of the weights that are quantised. The embeddings never are."""
        ends = self._model.get_input_embeddings(), self._model.get_output_embeddings()
        ranks = (_PACKED_RANK[self.method],) if self.method in _PACKED_RANK else (2, 3)
        skipped = [name for key in _UNPACKED_LISTS for name in self._settings.get(key) or ()]
        return [
            weight.numel()
            for name, weight in self._model.named_parameters()
            if self.bits and weight.dim() in ranks
            if not any(end and weight is end.weight for end in ends)
            if not any(part in name for part in skipped)
        ]

    @cached_property
    def _widest_matrix(self) -> int:
        head, modules = self._model.get_output_embeddings(), self._model.modules()
        linears = (each for each in modules if hasattr(each, "in_features") and each is not head)
        return max((each.in_features * each.out_features for each in linears), default=0)

    def _is_expanded(self) -> bool:
        """Whether transformers will undo the quantisation, for lack of a kernel."""
        if self.method == "compressed-tensors":  # at the first forward pass
            return not self._settings.get("use_optimized_inference")
        if self._elsewhere:
            return self.method == "mxfp4" and not is_kernels_available()
        try:
            quantiser = AutoHfQuantizer.from_config(dict(self._settings), pre_quantized=True)
            quantiser.validate_environment(device_map={}, weights_only=True)
        except Exception:  # each method has its own kinds. The commands refuse such a checkpoint
            return False
        return bool(getattr(quantiser.quantization_config, "dequantize", False))


def _stated_bits(settings: dict[str, Any]) -> int | None:
    if not settings:
        return None
    text = json.dumps(settings, default=str)
    if stated := re.search(r'"(?:num_)?bits": (\d+)', text):
        return int(stated[1])
    return 4 if re.search(r'"load_in_4bit": true|"quant_method": "\w*fp4"|Int4', text) else 8


def _stored_bytes(tensor: Any) -> int:
    """A quantised tensor has the shape and dtype of a plain one, and its bytes in its parts."""
    if hasattr(tensor, "__tensor_flatten__"):
        return sum(_stored_bytes(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])
    return int(tensor.nbytes)
