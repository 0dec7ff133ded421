"""Triton's interpreter, as the only way that kernels run in this process."""

from dataclasses import replace
from types import SimpleNamespace

import triton.language as tl
from triton.runtime import interpreter


def install():
    from vllm.model_executor.warmup.jit_warmup import JitWarmupRegistry
    from vllm.v1.sample.ops import topk_topp_sampler as sampler

    # The interpreter cannot run this one kernel, and vLLM has a PyTorch twin of it.
    sampler.apply_top_k_top_p_triton = lambda logits, k, p, **_: sampler.apply_top_k_top_p_pytorch(
        logits, k, p
    )
    JitWarmupRegistry.warmup = lambda self: None  # there is nothing to compile

    builder = interpreter.interpreter_builder  # outside debug mode its checks are thrown away
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)

    # The interpreter patches Triton's language anew for every call, which is most of a step's time.
    patch, patched = interpreter._patch_lang, []

    def patch_once(kernel):
        if not patched:
            patched.append(patch(SimpleNamespace(__globals__={"tl": tl, "core": tl.core})))
        return SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang = patch_once
