"""One token of the gated delta rule (Qwen3.5, Qwen3-Next, OLMo hybrids), in place on a CPU.

transformers' own step makes five temporaries of the state's size, which take most of a shared pass.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

STEP = "torch_recurrent_gated_delta_rule"
_MARK = "kvstream_may_overwrite"


def overwritable(state: Tensor) -> Tensor:
    setattr(state, _MARK, True)
    return state


def step_in_place(own: Callable[..., Any], /, *qkv: Tensor, **given: Any) -> Any:
    """q, k and v are [rows, 1, heads, size], and the state [rows, heads, key size, value size]."""
    state: Any = given.get("initial_state")
    ours = hasattr(state, _MARK) and state.is_cpu and len(qkv) == 3 and qkv[0].shape[1] == 1
    if not (ours and given.get("use_qk_l2norm_in_kernel")):
        return own(*qkv, **given)
    state = state.float()
    q, k, v = (part.float().flatten(0, 2)[:, None] for part in qkv)  # [rows * heads, 1, size]
    q, k = (
        (x * torch.rsqrt(x.square().sum(2, True) + 1e-6)).repeat_interleave(len(v) // len(x), 0)
        for x in (q, k)
    )
    decay, beta = (given[name].float().reshape(-1, 1, 1) for name in ("g", "beta"))
    memory = state.view(len(v), *state.shape[2:]).mul_(decay.exp())
    recalled, answered = (torch.cat([k, q], 1) @ memory).split(1, 1)
    delta = (v - recalled) * beta
    memory.addcmul_(k.mT, delta)
    out = (answered + (q @ k.mT) * delta) * q.shape[2] ** -0.5
    return out.view(qkv[2].shape).to(qkv[0].dtype), state
