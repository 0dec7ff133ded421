"""Opening a model in two steps, so that a request can be refused before its weights load."""

import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import transformers

from .._base.options import Options
from .._base.ram import check_ram
from .._hf.cache import StreamingCache
from .._hf.support import text_config
from .._measure.hardware import choose_device, choose_dtype
from .._measure.plan import Plan, plan
from .._measure.plan_model import Shapes, outline
from .._stream.backends import choose_backend
from .output import note
from .plan import shortfall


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
        with self._opening("architecture"):
            self.outline = outline(config)
        self._streams, config = Shapes(self.outline).streams, text_config(self.outline)
        self.context: int = getattr(config, "max_position_embeddings", None) or sys.maxsize

    def tokenizer(self) -> Any:
        with self._opening("tokenizer"):
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                self.name, trust_remote_code=False, model_max_length=sys.maxsize
            )
            if not tokenizer.encode("a", add_special_tokens=False):
                raise ValueError("it has no vocabulary")
        return tokenizer

    def check_options(self, options: Options) -> None:
        with warnings.catch_warnings(action="ignore"):  # the real cache gives them
            StreamingCache(self.outline, **asdict(options))

    def plan(self, options: Options, tokens: int, chunk: int | None = None) -> Plan:
        settings: dict[str, Any] = {"dtype": self.dtype, "device": self.device, **asdict(options)}
        return plan(self.outline, tokens, prefill_chunk=chunk, **settings)

    def check_fits(
        self, options: Options, tokens: int, beside_dense: bool = False, chunk: int | None = None
    ) -> Plan:
        """Refuses now what the cache would refuse, and what the memory would not hold."""
        self.check_options(options)
        choose_backend(options.backend, self.device)
        if not (needs := self.plan(options, tokens, chunk)).fits:
            raise MemoryError(shortfall(needs))
        if beside_dense and self.device.type == "cpu":
            check_ram(needs.ram_bytes + self.dense_bytes(tokens))
        return needs

    def dense_bytes(self, tokens: int) -> int:
        """What a DynamicCache holds for the layers that we stream."""
        return (
            2 * tokens * self.dtype.itemsize * sum(heads * size for heads, size, _ in self._streams)
        )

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
