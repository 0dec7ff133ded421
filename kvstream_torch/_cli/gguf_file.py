"""A model in llama.cpp's format. transformers reads it, and expands its weights.

Its loader skips some of a file's settings in silence, among them the RoPE scaling on which a long
context depends. Those are put into the config here, or the file is refused.
"""

import math
import re
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from transformers.integrations.gguf import read_gguf_metadata
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from .._text.decoder import special_tokens
from .._text.template import Template

OTHER_CHECKPOINT = "give --model the transformers checkpoint that it was made from"

# Gemma's 27B models, known by their depth, scale attention by the width over the number of heads.
_GEMMA_27B = {("gemma2", 46), ("gemma3_text", 62)}
_LLAMA_3 = {  # a file holds only the frequencies that follow from these
    "rope_type": "llama3",
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def names_gguf(name: str) -> bool:
    """A file, a folder with no other weights, or a hub name such as someone/model-GGUF:a.gguf."""
    if (path := Path(name)).is_file():
        with path.open("rb") as file:
            return path.suffix.lower() == ".gguf" or file.read(4) == b"GGUF"
    if path.is_dir():
        suffixes = {file.suffix.lower() for file in path.iterdir()}
        return ".gguf" in suffixes and not suffixes & {".safetensors", ".bin"}
    return bool(re.search(r"[-_.]gguf(:\w+)?$", path.name, re.IGNORECASE))


def located(name: str) -> Path:
    """The file that `name` means. One on the hub is fetched whole, since it holds the config."""
    if missing := [package for package in ("accelerate", "gguf") if not find_spec(package)]:
        raise ValueError(f"a GGUF file needs more packages; run pip install {' '.join(missing)}")
    if (path := Path(name)).is_file():
        return path.absolute()
    if path.is_dir():
        example = min(file for file in path.iterdir() if file.suffix.lower() == ".gguf")
        raise ValueError(f"{name} is a folder; give --model one of its files, such as {example}")
    repository, colon, file = name.partition(":")
    if not colon and path.suffix.lower() == ".gguf":
        raise ValueError(f"there is no file {name}; give --model its path, or REPOSITORY:FILE.gguf")
    if not file.lower().endswith(".gguf"):
        raise ValueError(f"give --model the whole name of a file there, as {repository}:FILE.gguf")
    try:
        return Path(hf_hub_download(repository, file))
    except Exception as error:  # the hub has many kinds
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(f"cannot fetch {file} from {repository} ({cause}); check both") from None


class GgufFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._metadata, self._tensors = read_gguf_metadata(str(path))
        if self._metadata.get("split.count", 1) > 1:
            raise ValueError("it is one of several parts, which llama-gguf-split --merge can join")

    def complete(self, config: Any) -> None:
        """Gives `config` the settings that transformers has skipped."""
        if (config.model_type, config.num_hidden_layers) in _GEMMA_27B:
            config.query_pre_attn_scalar = config.hidden_size // config.num_attention_heads
        if (width := self._own("attention.key_length")) and config.model_type == "qwen3":
            config.head_dim = width
        if (width := self._own("expert_feed_forward_length")) and "moe" in config.model_type:
            config.moe_intermediate_size = width
        rope = getattr(config, "rope_parameters", None) or {}
        self._scale(rope.get("full_attention", rope), config)

    def end_tokens(self, tokenizer: Any) -> set[int]:
        """No generation config comes with the file, and its EOS often does not end a turn."""
        keys = (f"tokenizer.ggml.{kind}_token_id" for kind in ("eos", "eot", "eom"))
        ends = {self._metadata[key] for key in keys if key in self._metadata}
        if tokenizer.chat_template:
            turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
            after = Template(tokenizer).text(turns, ()).rpartition("Hello")[2].lstrip()
            ends |= {i for i, name in special_tokens(tokenizer).items() if after.startswith(name)}
        return ends

    def _scale(self, rope: dict[str, Any], config: Any) -> None:
        kind = self._own("rope.scaling.type") or "none"
        if "rope_factors_long.weight" in self._tensors or kind not in ("none", "linear", "yarn"):
            raise ValueError("transformers does not read its RoPE scaling")
        if kind != "none" and (factor := self._own("rope.scaling.factor")):
            rope |= {"rope_type": kind, "factor": factor}
            if original := self._own("rope.scaling.original_context_length"):
                rope["original_max_position_embeddings"] = original
        elif "rope_freqs.weight" in self._tensors and rope.get("rope_type") == "default":
            self._scale_as_llama_3(rope, config)

    def _scale_as_llama_3(self, rope: dict[str, Any], config: Any) -> None:
        from gguf import GGUFReader

        tensors = {tensor.name: tensor for tensor in GGUFReader(self.path).tensors}
        divisors = torch.tensor(tensors["rope_freqs.weight"].data)
        rope |= _LLAMA_3 | {"factor": float(divisors.max())}
        plain = torch.exp(
            -math.log(rope["rope_theta"]) * torch.arange(len(divisors)) / len(divisors)
        )
        scaled = ROPE_INIT_FUNCTIONS["llama3"](config)[0]
        if scaled.shape != plain.shape or not scaled.allclose(plain / divisors, 1e-3, 0):
            raise ValueError("transformers does not read its RoPE frequencies")

    def _own(self, key: str) -> Any:
        return self._metadata.get(f"{self._metadata['general.architecture']}.{key}")
