"""The backend for latent attention (MLA), as in DeepSeek-V3."""

from typing import Any, NoReturn

from torch import Tensor
from vllm.v1.attention.backend import MLAAttentionImpl

from .._stream.latent import Expansion, joined, key_size
from .._stream.warm_up import AttentionShape
from .backend import Streamed, StreamingBackend
from .plugin import LATENT_BACKEND
from .support import refusal


class LatentAttention(Streamed, MLAAttentionImpl):
    """vLLM's layer would split a pass into prompts, which it expands, and decoding, which it
    absorbs. The core makes that choice for each chunk, so `attend` replaces the layer's step."""

    def __init__(
        self,
        num_heads: int,
        scale: float,
        kv_lora_rank: int,
        qk_rope_head_dim: int,
        kv_cache_dtype: str,
        kv_sharing_target_layer_name: str | None,
        **_: Any,
    ) -> None:
        if kv_sharing_target_layer_name:
            raise refusal("latent layers that read another's cache")
        size = key_size(kv_lora_rank, qk_rope_head_dim)
        shape = AttentionShape(1, num_heads, size, latent=kv_lora_rank)
        Streamed.__init__(self, shape, scale, kv_cache_dtype)

    def attend(
        self, layer: Any, q: Tensor, latents: Tensor, rotated: Tensor, *_: Any, **more: Any
    ) -> Tensor:
        """q [tokens, heads, size] is the model's own, and the output is [tokens, heads * size]."""
        output: Tensor = more["output"]
        if (passes := self.passes) is None or (plan := passes.plan) is None:
            return output.zero_()
        passes.cache.attend(
            plan,
            self.index,
            q,
            *joined(latents[:, None], rotated.reshape(len(q), 1, -1)),
            scale=self.scale,
            expansion=Expansion(layer.W_UK_T, layer.W_UV.mT),
            out=output.view(len(q), self.num_heads, -1),
        )
        return output

    def do_kv_cache_update(self, *_: Any) -> None:
        """`attend` appends."""

    def fused_output_quant_supported(self, quant_key: object) -> bool:
        return False

    def forward_mqa(self, *_: Any) -> NoReturn:
        raise refusal("a model that runs its own latent attention")


class LatentBackend(StreamingBackend):
    @staticmethod
    def get_name() -> str:
        return LATENT_BACKEND

    @staticmethod
    def get_impl_cls() -> type[Streamed]:
        return LatentAttention

    @classmethod
    def is_mla(cls) -> bool:
        return True
