"""What we cannot serve in vLLM. All of it is refused at start-up."""

from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention, MLAAttention

from .._base.advice import setting
from .._stream.stream import MAX_HEAD_DIM
from .arguments import vllm_setting

_STOCK = "serve this model with stock vLLM"


def check_config(config: VllmConfig) -> None:
    model, cache, parallel = config.model_config, config.cache_config, config.parallel_config
    drafts = config.speculative_config
    context_ranks = parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size
    for found, what, remedy in (
        (getattr(model.hf_text_config, "index_topk", None), "a model's own indexer", _STOCK),
        (model.use_mla and config.lora_config, "LoRA with latent attention", "merge the adapter"),
        (model.is_encoder_decoder, "encoder-decoder models", _STOCK),
        (model.is_diffusion, "diffusion models", _STOCK),
        (model.runner_type != "generate", f"the {model.runner_type} runner", _STOCK),
        (model.rswa_window, "reference sliding-window attention", _STOCK),
        (config.attention_config.use_non_causal, "attention that is not causal", _STOCK),
        (
            model.is_mm_prefix_lm,
            "images whose tokens attend to each other both ways",
            f"set {vllm_setting('language_model_only')} to serve this model's text",
        ),
        (
            cache.cache_dtype != "auto",
            f"{vllm_setting('kv_cache_dtype')}={cache.cache_dtype}",
            f"leave it at auto, and choose one of our formats with {setting('format')}",
        ),
        (cache.kv_sharing_fast_prefill, vllm_setting("kv_sharing_fast_prefill"), "turn it off"),
        (cache.prefix_match_unit, vllm_setting("prefix_match_unit"), "leave it unset"),
        (config.kv_transfer_config, "KV connectors and vLLM's own offloading", "remove them"),
        (
            config.scheduler_config.disable_hybrid_kv_cache_manager,
            vllm_setting("disable_hybrid_kv_cache_manager"),
            "turn it off",
        ),
        (model.enable_sleep_mode, "sleep mode", "turn it off"),
        (context_ranks > 1, "context parallelism", "use tensor or pipeline parallelism"),
        (
            parallel.data_parallel_size > 1 or parallel.data_parallel_index,
            "data parallelism",
            "start a server for each replica, each with its own ram",
        ),
        (parallel.use_ubatching, "dual-batch overlap", "turn it off"),
        (drafts and drafts.enable_adaptive_verification, "adaptive verification", "turn it off"),
    ):
        if found:
            raise refusal(what, remedy)


def check_layers(config: VllmConfig, ours: dict[str, Attention | MLAAttention]) -> None:
    """`ours` are the layers that vLLM gave to our backend."""
    for name, layer in ours.items():
        plain = type(layer).get_kv_cache_config is Attention.get_kv_cache_config
        if not plain and type(layer) is not MLAAttention:
            raise refusal(f"{type(layer).__name__} layers")
        if (layer.impl.shape.latent or layer.head_size) > MAX_HEAD_DIM:
            raise refusal(f"heads of more than {MAX_HEAD_DIM} channels, as in {name}")
        if plain and layer.head_size_v != layer.head_size:
            raise refusal(f"values of another size than the keys, as in {name}")
        if not plain and not hasattr(layer, "W_UK_T"):
            raise refusal("AITER's quantised latent attention", "turn it off")
    for name, layer in config.compilation_config.static_forward_context.items():
        source = getattr(layer, "kv_sharing_target_layer_name", None)
        if source and (name in ours) != (source in ours):
            raise refusal(f"{name} reading the keys of {source}", "if it drafts, draft with ngram")


def refusal(what: str, remedy: str = _STOCK) -> ValueError:
    return ValueError(f"kvstream does not support {what} in vLLM; {remedy}")
