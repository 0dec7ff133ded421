"""Opening a model in two steps, so that a request can be refused before its weights load."""

import inspect
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from .._base.options import Options
from .._base.ram import check_ram
from .._hf.cache import StreamingCache
from .._hf.support import head_shape, is_streamed, stock_layers, text_config
from .._measure.hardware import choose_device, choose_dtype
from .._stream.backends import choose_backend
from .output import note


class Checkpoint:
    def __init__(self, name: str, device: str, dtype: str) -> None:
        self.device = choose_device(device)
        self.dtype = choose_dtype(dtype, self.device)
        self.name = str(Path(name).expanduser()) if name.startswith("~") else name
        if name.startswith((".", "/", "~")) and not Path(self.name).is_dir():
            raise ValueError(f"there is no folder {name}; give --model a folder or a hub name")
        if not sys.stderr.isatty():
            transformers.logging.disable_progress_bar()
        with self._opening("configuration"):
            config = transformers.AutoConfig.from_pretrained(self.name, trust_remote_code=False)
        if config.is_encoder_decoder:
            raise ValueError(f"{name} is an encoder-decoder; choose a decoder-only model")
        with self._opening("architecture"), torch.device("meta"):
            self.outline = transformers.AutoModelForCausalLM.from_config(config)
        config = text_config(self.outline)
        layers = enumerate(stock_layers(self.outline))
        self.heads = [head_shape(config, i) for i, layer in layers if is_streamed(layer, config)]
        self.context: int = getattr(config, "max_position_embeddings", None) or sys.maxsize

    def tokenizer(self) -> Any:
        with self._opening("tokenizer"):
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                self.name, trust_remote_code=False, model_max_length=sys.maxsize
            )
            if not tokenizer.encode("a", add_special_tokens=False):
                raise ValueError("it has no vocabulary")
        return tokenizer

    def check_fits(self, options: Options, tokens: int, beside_dense: bool = False) -> None:
        """Refuses now what the cache would refuse. On a CPU, the device's share is in RAM too."""
        with warnings.catch_warnings(action="ignore"):  # the real cache gives them
            StreamingCache(self.outline, **asdict(options))
        choose_backend(options.backend, self.device)
        page = sum(heads * options.layout(size).page_bytes for heads, size in self.heads)
        on_device = min(tokens, options.resident) * page // options.page
        on_device += self.dense_bytes(tokens) if beside_dense else 0
        check_ram(tokens * page // options.page + (on_device if self.device.type == "cpu" else 0))

    def dense_bytes(self, tokens: int) -> int:
        """What a DynamicCache holds for the layers that we stream."""
        return 2 * tokens * self.dtype.itemsize * sum(heads * size for heads, size in self.heads)

    def load(self) -> Any:
        note(f"loading {self.name} on {self.device}, in {str(self.dtype).removeprefix('torch.')}")
        with self._opening("weights"):
            model = transformers.AutoModelForCausalLM.from_pretrained(
                self.name, dtype=self.dtype, trust_remote_code=False
            )
        return model.to(self.device).eval()

    @contextmanager
    def _opening(self, part: str) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise
        except Exception as error:  # the hub, safetensors and tokenizers each have their own kinds
            cause = re.split(r"\.\s|\n", str(error).strip())[0]
            raise ValueError(
                f"cannot load the {part} of model {self.name}: {cause}; give --model a hub name "
                "that you can reach, or a folder with a whole transformers decoder"
            ) from None


def cache_keyword(model: Any) -> str:
    """transformers is renaming this argument, and a model ignores the name that it lacks."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def stepper(model: Any, cache: Any) -> Callable[..., Tensor]:
    """A function that feeds tokens to one sequence, and returns the last `keep` rows of logits."""
    arguments = {cache_keyword(model): cache, "use_cache": True}

    @torch.inference_mode()
    def feed(tokens: list[int], keep: int = 1) -> Tensor:
        ids = torch.tensor([tokens], device=model.device)
        logits: Tensor = model(ids, logits_to_keep=keep, **arguments).logits
        return logits[0, -keep:]

    return feed
