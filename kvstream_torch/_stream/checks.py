"""Checks of a call's tensors. Each error names the argument."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._base.options import parse_size
from .._base.tensors import DTYPES, plain
from ..kernels.layout import MAX_QUERIES


def check_kv(
    k: Tensor, v: Tensor, heads: int, head_dim: int, latent: int, held: Tensor | None
) -> None:
    """`held` has the batch, dtype and device that the stream already serves."""
    _check_tensor("k", k, 4, f"[batch, {heads}, tokens, {head_dim}]")
    if k.shape[1] != heads or k.shape[3] != head_dim or not k.shape[0]:
        raise ValueError(
            f"k has shape {list(k.shape)}, but this stream has kv_heads={heads} and "
            f"head_dim={head_dim}: it must be [batch, {heads}, tokens, {head_dim}]"
        )
    if k.is_meta and held is None:
        raise ValueError("device meta holds no data; move the inputs to a real device")
    if k.dtype not in DTYPES.values():
        raise ValueError(f"k has dtype {k.dtype}; use float32, float16 or bfloat16")
    _check_tensor("v", v, 4, "that of k")
    if v.shape != (*k.shape[:3], latent or head_dim):
        raise ValueError(f"v has shape {list(v.shape)}; it must match k's {list(k.shape)}")
    _check_alike("v", v, "k", k)
    if held is not None:
        remedy = "; call reset() to start another sequence"
        if k.shape[0] != held.shape[0]:
            raise ValueError(f"k has batch {len(k)}, but the stream has {len(held)}{remedy}")
        _check_alike("k", k, "the stream", held, remedy)


def check_q(q: Tensor, k: Tensor, head_dim: int, may_be_shorter: bool) -> None:
    batch, heads, tokens, _ = k.shape
    _check_tensor("q", q, 4, "[batch, heads, tokens, head_dim]")
    fits = q.shape[2] == tokens or (may_be_shorter and 0 < q.shape[2] < tokens)
    if q.shape[0] != batch or q.shape[3] != head_dim or not fits:
        raise ValueError(
            f"q has shape {list(q.shape)}; to match k's batch, tokens and head_dim it must be "
            f"[{batch}, heads, {tokens}, {head_dim}]"
        )
    if q.shape[1] % heads or not q.shape[1]:
        raise ValueError(f"q has {q.shape[1]} heads; that must be a multiple of kv_heads={heads}")
    _check_alike("q", q, "k", k)


def checked_mask(mask: Tensor | None, k: Tensor) -> Tensor | None:
    if mask is None:
        return None
    shape = [k.shape[0], k.shape[2]]
    _check_tensor("mask", mask, 2, f"[batch, tokens] = {shape}")
    if list(mask.shape) != shape:
        raise ValueError(f"mask has shape {list(mask.shape)}; it must be [batch, tokens] = {shape}")
    if mask.is_floating_point() or mask.is_complex():
        raise ValueError(f"mask has dtype {mask.dtype}; use bool, with False for padding")
    _check_device("mask", mask, "k", k)
    return mask.bool()


def checked_indices(
    indices: Tensor | None, q: Tensor, k: Tensor, wanted: bool, length: int
) -> Tensor:
    """`length` includes this call's tokens."""
    if indices is None:
        raise ValueError("selector=None needs indices= in every call; for dense use budget=None")
    if not wanted:
        raise ValueError("indices= needs a stream that was made with selector=None")
    batch, heads, queries = k.shape[0], k.shape[1], q.shape[2]
    shape = (
        f"[batch, queries, n] = [{batch}, {queries}, n], or "
        f"[batch, kv_heads, queries, n] = [{batch}, {heads}, {queries}, n]"
    )
    _check_tensor("indices", indices, 4 if getattr(indices, "ndim", 0) == 4 else 3, shape)
    if indices.shape[:-1] not in ((batch, queries), (batch, heads, queries)):
        raise ValueError(f"indices has shape {list(indices.shape)}; it must be {shape}")
    if indices.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"indices has dtype {indices.dtype}; use int32 or int64")
    _check_device("indices", indices, "q", q)
    # A decode step must not wait for a GPU, so there the kernel records the fault.
    if indices.numel() and (not indices.is_cuda or q.shape[2] > MAX_QUERIES):
        low, high = map(int, indices.aminmax())
        if low < -1 or high >= length:
            raise ValueError(
                f"indices holds {low if low < -1 else high}, which is out of range; use positions "
                f"from 0 to {length - 1}, or -1 for none"
            )
    return plain(indices)


def checked_sinks(sinks: Tensor, q: Tensor) -> Tensor:
    _check_tensor("sinks", sinks, 1, f"[{q.shape[1]}]")
    if len(sinks) != q.shape[1] or sinks.dtype not in DTYPES.values():
        raise ValueError(f"sinks must hold one float for each of q's {q.shape[1]} heads")
    _check_device("sinks", sinks, "q", q)
    return plain(sinks).contiguous()


def checked_order(rows: Tensor | Sequence[int], batch: int) -> list[int]:
    listed = rows.tolist() if isinstance(rows, Tensor) else rows
    if not isinstance(listed, Sequence) or not listed:
        raise ValueError("rows must list at least one sequence number")
    return [parse_size("each of rows", row, least=0, most=batch - 1) for row in listed]


def _check_tensor(name: str, value: object, dims: int, shape: str) -> None:
    if not isinstance(value, Tensor):
        raise ValueError(f"{name} must be a tensor, not {type(value).__name__}")
    if type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__:  # kernels need an address
        raise ValueError(f"{name} is a {type(value).__name__}; pass the plain tensor that it wraps")
    if value.dim() != dims:
        raise ValueError(f"{name} has shape {list(value.shape)}; it must be {shape}")


def _check_alike(name: str, value: Tensor, other: str, like: Tensor, remedy: str = "") -> None:
    if value.dtype != like.dtype:
        raise ValueError(f"{name} has dtype {value.dtype}, but {other} has {like.dtype}{remedy}")
    _check_device(name, value, other, like, remedy)


def _check_device(name: str, value: Tensor, other: str, like: Tensor, remedy: str = "") -> None:
    if value.device != like.device:
        raise ValueError(
            f"{name} is on device {value.device}, but {other} is on {like.device}{remedy}"
        )
