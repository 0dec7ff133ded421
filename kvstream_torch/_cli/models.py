"""Opening a model in two steps, so that a request can be refused before its weights load."""

import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from json import JSONDecodeError
from pathlib import Path
from typing import Any

import transformers
from transformers.quantizers import AutoHfQuantizer

from .._base.advice import shown_bytes
from .._base.options import Options
from .._base.ram import check_free_ram
from .._hf.cache import StreamingCache
from .._hf.identity import mark_unchanging
from .._measure.hardware import choose_device, choose_dtype
from .._memory.choose import choose
from .._memory.cost import Job
from .._memory.shapes import Shapes, auto_class, outline
from .._memory.weights import Weights
from .._stream.backends import choose_backend
from .._text.answer import Ends
from .compiling import compile_kernels
from .gguf_file import OTHER_CHECKPOINT, GgufFile, located, names_gguf
from .output import note

_PARSING = JSONDecodeError, UnicodeDecodeError


class Checkpoint:
    """A model of which only the config has been read. `context` is the most tokens it may take."""

    def __init__(self, name: str, device: str, dtype: str) -> None:
        self.device = choose_device(device)
        self.dtype = choose_dtype(dtype, self.device)
        self.name = str(Path(name).expanduser()) if name.startswith("~") else name
        if not sys.stderr.isatty():
            transformers.logging.disable_progress_bar()
        self._gguf: GgufFile | None = None
        self._place, self._file = self.name, dict[str, str]()  # as from_pretrained takes them
        self._config = config = self._gguf_config() if names_gguf(self.name) else self._own_config()
        if config.is_encoder_decoder:
            raise ValueError(f"{name} is an encoder-decoder; choose a decoder-only model")
        with self._opening("architecture"):
            self.outline, self._auto_class = outline(config), auto_class(config)
        self._quantisation = getattr(config, "quantization_config", None)
        self._shapes = Shapes(self.outline)
        self._streams = self._shapes.streams
        self.context: int = self._shapes.trained_context or sys.maxsize
        self._tokenizer: Any = None
        if self._gguf:
            self._note_expansion(self._gguf.path.stat().st_size)

    def tokenizer(self) -> Any:
        if self._tokenizer is None:
            with self._opening("tokenizer"):
                unlimited = {"model_max_length": sys.maxsize}
                self._tokenizer = self._read(transformers.AutoTokenizer, **unlimited)
                if not self._tokenizer.encode("a", add_special_tokens=False):
                    raise ValueError("it has no vocabulary")
        return self._tokenizer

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

    def choose(self, options: Options, **sizes: Any) -> Job:
        """Refuses now what the cache would refuse, and what the memory would not hold."""
        self.check_options(options)
        self.check_machine(options)
        place: dict[str, Any] = {"dtype": self.dtype, "device": self.device}
        return choose(self.outline, options, **place, copies_weights=True, **sizes)

    def check_fits(self, options: Options, tokens: int, beside_dense: bool = False) -> None:
        """For one sequence, and perhaps a dense cache of it too."""
        sizes = {"context": tokens, "rows": 1, "resident": options.resident, "reuse_ram": 0}
        job = self.choose(options, **sizes, drafts=False)
        if beside_dense and self.device.type == "cpu":
            check_free_ram(job.totals[1] - job.cost.weight_copy + self.dense_bytes(tokens))

    def dense_bytes(self, tokens: int) -> int:
        """What a DynamicCache holds for the layers that we stream."""
        values = sum(s.kv_heads * s.head_dim * (1 if s.latent else 2) for s in self._streams)
        return tokens * values * self.dtype.itemsize

    def load(self) -> Any:
        note(f"loading {self.name} on {self.device}, in {str(self.dtype).removeprefix('torch.')}")
        # Quantised weights are made on their device, and some kinds cannot move afterwards.
        placed = {"device_map": {"": self.device}} if self._quantisation else {}
        if self._gguf:
            model = self._load_gguf(self._gguf)
        else:
            with self._opening("weights"):
                model = self._read(self._auto_class, dtype=self.dtype, **placed)
        self._streams = Shapes(model).streams  # loading settles the dtypes of a layer's own inputs
        model = (model if placed else model.to(self.device)).eval()
        mark_unchanging(model)  # a command owns its model
        return model

    def warm_up(self, options: Options | list[Options], tokens: int) -> None:
        """Compiles every kernel that a job of up to `tokens` tokens will run. Call `load` first."""
        settings = options if isinstance(options, list) else [options]
        compile_kernels(settings, self._streams, self.dtype, self.device, tokens)

    def _own_config(self) -> Any:
        _check_name(self.name)
        with self._opening("configuration"):
            config = self._read(transformers.AutoConfig)
            try:  # loading the model would skip one that does not parse, and its end tokens too
                transformers.GenerationConfig.from_pretrained(self.name)
            except OSError as error:
                is_there = Path(self.name, "generation_config.json").exists()
                if is_there or isinstance(error.__context__, _PARSING):
                    raise
        return config

    def _gguf_config(self) -> Any:
        path = located(self.name)
        self._place, self._file = str(path.parent), {"gguf_file": str(path)}
        with self._opening("configuration"):
            self._gguf = GgufFile(path)
            config = self._read(transformers.AutoConfig)
            self._gguf.complete(config)
        return config

    def _note_expansion(self, stored: int) -> None:
        if (loaded := Weights(self.outline).bytes(self.dtype)) > stored:
            note(
                f"note: transformers expands the weights of {self.name} as it loads them, from "
                f"{shown_bytes(stored)} to {shown_bytes(loaded)} ({loaded / stored:.1f} times)"
            )

    def _read(self, kind: Any, **more: Any) -> Any:
        return kind.from_pretrained(self._place, trust_remote_code=False, **self._file, **more)

    def _load_gguf(self, file: GgufFile) -> Any:
        """transformers keeps weights packed only on Apple's GPUs, so it is spared the attempt."""
        check_free_ram(Weights(self.outline).bytes(self.dtype))  # on their way to a GPU too
        tokenizer = self.tokenizer()
        with self._opening("weights"):
            model, report = self._read(
                self._auto_class,
                config=self._config,
                dtype=self.dtype,
                quantization_config=transformers.GgufConfig(dequantize=True),
                output_loading_info=True,
            )
            if missing := sorted(report["missing_keys"]):
                raise ValueError(f"transformers finds no {missing[0]} in it")
        ends = Ends.of(tokenizer, model.generation_config).tokens | file.end_tokens(tokenizer)
        model.generation_config.eos_token_id = sorted(ends)
        return model

    @contextmanager
    def _opening(self, part: str) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise
        except Exception as error:  # the hub, safetensors and tokenizers each have their own kinds
            fault = f"{_first_sentence(error)}; {OTHER_CHECKPOINT}" if self._file else _fault(error)
            raise ValueError(f"cannot load the {part} of model {self.name}: {fault}") from None


def _fault(error: Exception) -> str:
    """The cause and the remedy. People edit config.json by hand, as when they add YaRN."""
    if isinstance(parsing := error.__context__, _PARSING):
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


def _check_name(name: str) -> None:
    if (path := Path(name)).is_file():
        raise ValueError(f"{name} is a file; give --model the folder that holds config.json")
    if name.startswith((".", "/", "~")) and not path.is_dir():
        raise ValueError(f"there is no folder {name}; give --model a folder or a hub name")
