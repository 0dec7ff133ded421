"""Opening a model in two steps, so that a request can be refused before its weights load."""

import re
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from json import JSONDecodeError
from pathlib import Path
from typing import Any

import transformers
from transformers.quantizers import AutoHfQuantizer

from .._base.options import Options
from .._base.ram import check_ram
from .._hf.cache import StreamingCache
from .._measure.hardware import choose_device, choose_dtype
from .._measure.plan import MemoryPlan, plan
from .._memory.choose import choose
from .._memory.cost import Job
from .._memory.shapes import Shapes, auto_class, outline
from .._stream.backends import choose_backend
from .compiling import compile_kernels
from .output import note


class Checkpoint:
    """A model of which only the config has been read. `context` is the most tokens it may take."""

    def __init__(self, name: str, device: str, dtype: str) -> None:
        self.device = choose_device(device)
        self.dtype = choose_dtype(dtype, self.device)
        self.name = str(Path(name).expanduser()) if name.startswith("~") else name
        _check_name(name, Path(self.name))
        if not sys.stderr.isatty():
            transformers.logging.disable_progress_bar()
        with self._opening("configuration"):
            config = transformers.AutoConfig.from_pretrained(self.name, trust_remote_code=False)
        if config.is_encoder_decoder:
            raise ValueError(f"{name} is an encoder-decoder; choose a decoder-only model")
        with self._opening("architecture"):
            self.outline, self._auto_class = outline(config), auto_class(config)
        self._quantisation = getattr(config, "quantization_config", None)
        self._shapes = Shapes(self.outline)
        self._streams = self._shapes.streams
        self.context: int = self._shapes.trained_context or sys.maxsize

    def tokenizer(self) -> Any:
        with self._opening("tokenizer"):
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                self.name, trust_remote_code=False, model_max_length=sys.maxsize
            )
            if not tokenizer.encode("a", add_special_tokens=False):
                raise ValueError("it has no vocabulary")
        return tokenizer

    def allow(self, tokens: int) -> None:
        """Makes `context` the length that the user asked for, even past the model's training."""
        self.check_positions(tokens)
        if (trained := self._shapes.trained_context) and tokens > trained:
            note(
                f"note: {self.name} is trained for {trained:,} tokens, and may answer poorly at "
                f"{tokens:,}"
            )
        self.context = tokens

    def check_positions(self, tokens: int) -> None:
        if (most := self._shapes.positions) and tokens > most:
            raise ValueError(
                f"the context of {self.name} is {most}, and it has no positions for {tokens} "
                "tokens; lower --context, or choose a model with a longer one"
            )

    def check_options(self, options: Options) -> None:
        with warnings.catch_warnings(action="ignore"):  # the real cache gives them
            StreamingCache(self.outline, **asdict(options))

    def check_machine(self, options: Options) -> None:
        """Refuses kernels, or quantised weights, that need something which is not installed."""
        choose_backend(options.backend, self.device)
        if not self._quantisation:
            return
        try:
            quantiser = AutoHfQuantizer.from_config(self._quantisation, pre_quantized=True)
            quantiser.validate_environment(device_map={"": self.device}, weights_only=True)
        except Exception as error:  # each method of quantising has its own kinds
            raise ValueError(
                f"the quantised weights of {self.name} cannot load here: {_first_sentence(error)}"
            ) from None

    def plan(
        self,
        options: Options,
        tokens: int,
        chunk: int | None = None,
        rows: int = 1,
        reuse: Mapping[str, Any] | None = None,
    ) -> MemoryPlan:
        """`reuse` has the --reuse flags that were given. With none, no prompt is kept."""
        settings: dict[str, Any] = {"dtype": self.dtype, "device": self.device, **asdict(options)}
        limits = (reuse or {"reuse_ram": 0}).items()
        settings |= {name: size for name, size in limits if name in ("reuse_ram", "reuse_device")}
        return plan(self.outline, tokens, parallel=rows, prefill_chunk=chunk, **settings)

    def choose(self, options: Options, **sizes: Any) -> Job:
        """Refuses now what the cache would refuse, and what the memory would not hold."""
        self.check_options(options)
        self.check_machine(options)
        place: dict[str, Any] = {"dtype": self.dtype, "device": self.device}
        return choose(self.outline, options, **place, copies_weights=True, **sizes)

    def check_fits(
        self,
        options: Options,
        tokens: int,
        beside_dense: bool = False,
        chunk: int | None = None,
        rows: int = 1,
        reuse: Mapping[str, Any] | None = None,
    ) -> MemoryPlan:
        """Refuses now what the cache would refuse, and what the memory would not hold."""
        self.check_options(options)
        self.check_machine(options)
        if not (needs := self.plan(options, tokens, chunk, rows, reuse)).fits:
            raise MemoryError(needs.summary)
        if beside_dense and self.device.type == "cpu":
            check_ram(needs.ram_bytes + self.dense_bytes(tokens))
        return needs

    def dense_bytes(self, tokens: int) -> int:
        """What a DynamicCache holds for the layers that we stream."""
        values = sum(s.kv_heads * s.head_dim * (1 if s.latent else 2) for s in self._streams)
        return tokens * values * self.dtype.itemsize

    def load(self) -> Any:
        note(f"loading {self.name} on {self.device}, in {str(self.dtype).removeprefix('torch.')}")
        # Quantised weights are made on their device, and some kinds cannot move afterwards.
        placed = {"device_map": {"": self.device}} if self._quantisation else {}
        with self._opening("weights"):
            model = self._auto_class.from_pretrained(
                self.name, dtype=self.dtype, trust_remote_code=False, **placed
            )
        self._streams = Shapes(model).streams  # loading settles the dtypes of a layer's own inputs
        return (model if placed else model.to(self.device)).eval()

    def warm_up(self, options: Options | list[Options], tokens: int) -> None:
        """Compiles every kernel that a job of up to `tokens` tokens will run. Call `load` first."""
        settings = options if isinstance(options, list) else [options]
        compile_kernels(settings, self._streams, self.dtype, self.device, tokens)

    @contextmanager
    def _opening(self, part: str) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise
        except Exception as error:  # the hub, safetensors and tokenizers each have their own kinds
            raise ValueError(
                f"cannot load the {part} of model {self.name}: {_fault(error)}"
            ) from None


def _fault(error: Exception) -> str:
    """The cause and the remedy. People edit config.json by hand, as when they add YaRN."""
    if isinstance(parsing := error.__context__, JSONDecodeError | UnicodeDecodeError):
        return f"{_first_sentence(error)} ({parsing}); mend it, and save it as plain UTF-8"
    if isinstance(error, KeyError):
        return f"transformers does not know {error}; check config.json, or upgrade transformers"
    return (
        f"{_first_sentence(error)}; give --model a hub name that you can reach, or a folder with a "
        "whole transformers decoder"
    )


def _first_sentence(error: Exception) -> str:
    text = re.sub(r":\n\s*", ": ", str(error).strip())
    return re.split(r"\.(?:\s|$)|\n", text)[0]


def _check_name(name: str, path: Path) -> None:
    if _is_gguf(path):
        raise ValueError(
            f"{name} is in GGUF, llama.cpp's format, which kvstream does not read; give --model "
            "the transformers checkpoint that it was made from, or a 4-bit one of that to save "
            "memory"
        )
    if path.is_file():
        raise ValueError(f"{name} is a file; give --model the folder that holds config.json")
    if name.startswith((".", "/", "~")) and not path.is_dir():
        raise ValueError(f"there is no folder {name}; give --model a folder or a hub name")


def _is_gguf(path: Path) -> bool:
    """A file, a folder with no other weights, or a hub name such as someone/model-GGUF:Q4_K_M."""
    if path.is_file():
        with path.open("rb") as file:
            return path.suffix.lower() == ".gguf" or file.read(4) == b"GGUF"
    if path.is_dir():
        suffixes = {file.suffix.lower() for file in path.iterdir()}
        return ".gguf" in suffixes and not suffixes & {".safetensors", ".bin"}
    return bool(re.search(r"[-_.]gguf(:\w+)?$", path.name, re.IGNORECASE))
