import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability, Platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum

_HOPPER = DeviceCapability(9, 0)
_AS_ON_A_GPU = (  # vLLM's CPU platform would change these
    ("scheduler_config", "async_scheduling"),
    ("scheduler_config", "enable_chunked_prefill"),
    ("scheduler_config", "max_num_batched_tokens"),
    ("cache_config", "enable_prefix_caching"),
    ("cache_config", "block_size"),
)

torch.cuda.get_device_capability = lambda device=None: tuple(_HOPPER)  # TRITON_ATTN asks
# With these, vLLM would call the compiled kernels of its CPU build.
torch.cpu._is_avx512_bf16_supported = torch.cpu._is_amx_tile_supported = lambda: False
_library = torch.library.Library("_C", "FRAGMENT")
_library.define("init_cpu_memory_env(int[] nodes) -> ()")
_library.impl("init_cpu_memory_env", lambda nodes: None, "CompositeExplicitAutograd")


class NoGpu(CpuPlatform):
    """Chooses backends, block sizes and scheduling as vLLM does on a GPU."""

    update_block_size_for_backend = classmethod(Platform.update_block_size_for_backend.__func__)

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def check_and_update_config(cls, vllm_config):
        kept = [(getattr(vllm_config, part), name) for part, name in _AS_ON_A_GPU]
        values = [getattr(*place) for place in kept]
        super().check_and_update_config(vllm_config)
        for place, value in zip(kept, values, strict=True):
            setattr(*place, value)
        vllm_config.compilation_config.custom_ops = ["none"]

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        backend = selected_backend or AttentionBackendEnum.TRITON_ATTN
        layer = attn_selector_config._asdict()
        if reasons := backend.get_class().validate_configuration(
            device_capability=_HOPPER, **layer
        ):
            raise ValueError(f"{backend.name} is not valid here: {reasons}")
        return backend.get_path()
