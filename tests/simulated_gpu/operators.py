"""torch's operators for the CUDA dispatch key: CPU kernels, under CUDA's rules.

They sit at the bottom of the dispatcher, so every thread has them, and all that is above (indexing,
`.to`, `.numpy()`, `torch.tensor`, dispatch modes) is torch's own code for CUDA tensors.
"""

import ctypes
import warnings
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.bias import CausalBias

from .api import gpu_generators
from .memory import PinnedBlock, as_device_sees, block_of, scramble, span_of, to_device
from .state import breach, selected
from .streams import current_stream, gpu_of

aten = torch.ops.aten
CPU = torch.DispatchKeySet(torch.DispatchKey.CPU)
_METADATA = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"}
_METADATA |= {"set_", "is_set_to"}
_COMPOSITES = {"convolution", "_grouped_mm"}  # on CUDA they would choose kernels that a CPU lacks
_INDEXING = {"index", "_index_put_impl_"}
_TAKE_CPU_SCALARS = {"fill_", "masked_fill_", "index_fill_", "_index_put_impl_", "where"}
_READ_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_library = torch.library.Library("aten", "IMPL")
_kept = []  # what C++ points to


def tensors(value):
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, dict):
        value = [*value.values()]
    return [t for each in value for t in tensors(each)] if isinstance(value, list | tuple) else []


def mapped(function, value):
    """With each tensor replaced. An operator's arguments are shallow, and pytrees are slow."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, dict):
        return {name: mapped(function, each) for name, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(mapped(function, each) for each in value)
    return value


@cache
def written_arguments(op):
    """The place and the name of each."""
    arguments = enumerate(op._schema.arguments)
    return [(at, each.name) for at, each in arguments if each.alias_info and each.is_write]


def check(op, name, args, kwargs, given):
    """Raises or waits where CUDA would. Returns the stream that runs the operator."""
    waits_for = None
    if name in _INDEXING:
        indices = tensors(args[1])
        masks = any(index.dtype == torch.bool and index.is_cuda for index in indices)
        fills = name != "index" and len(indices) == 1 and args[2].is_cpu and args[2].numel() == 1
        if any(index.is_cpu for index in indices) or (masks and not fills):
            waits_for = "indexing by a mask or from the host"
        elif name != "index" and args[2].is_cpu and not masks:
            waits_for = "storing a host value by index"
        given = [t for t in given if t.is_cuda or not any(t is index for index in indices)]
    elif not _READ_VALUES.isdisjoint(op.tags) and kwargs.get("output_size") is None:
        waits_for = name
    if torch.Tag.pointwise in op.tags or name in _TAKE_CPU_SCALARS:
        written = args[0] if name.endswith("_") else kwargs.get("out")
        given = [t for t in given if t.dim() or t.is_cuda or t is written]
    if len(devices := {t.device for t in given}) > 1:
        raise breach(f"{op} expected all tensors on one device, got {sorted(map(str, devices))}")
    if (generator := kwargs.get("generator")) and generator._cdata not in gpu_generators:
        raise breach(f"{op} expected a CUDA generator")
    stream = current_stream(kwargs.get("device") or devices.pop())
    if waits_for:
        stream.synchronize(waits_for)
    return stream


def accesses_of(read, written):
    """(block, start, end, writes) for each tensor that is on the device or pinned."""
    pairs = [(t, False) for t in read] + [(t, True) for t in written]
    return [(b, *span_of(t), writes) for t, writes in pairs if t.numel() and (b := block_of(t))]


def submit(stream, name, accesses, action):
    """Without an action, the operator has just run."""

    def work(moment):
        for block, start, end, writes in accesses:
            block.use(moment, start, end, writes, name)
            if block.gpu is None:
                block.take_host_writes(start, end)
                block.begin_transfer(moment, np.array([start, end]), writes, by_kernel=False)
        if action:
            action()

    stream.submit(work, "operators", [block for block, *_ in accesses])


def run(op, name, *args, **kwargs):
    given = tensors((args, kwargs))
    stream = check(op, name, args, kwargs, given)
    places = written_arguments(op)
    written = tensors([args[at] if at < len(args) else kwargs.get(key) for at, key in places])
    if takes_tensor_for_number(op, args):
        op = op.overloadpacket
    kwargs |= {"device": torch.device("cpu")} if "device" in kwargs else {}
    aliases = {id(t): as_device_sees(t) if t.is_cuda else t.clone() for t in given}
    cpu_args, cpu_kwargs = mapped(lambda t: aliases[id(t)], (args, kwargs))
    call, originals = partial(op, *cpu_args, **cpu_kwargs), {id(aliases[id(t)]): t for t in given}

    def returned(made):
        if (own := originals.get(id(made))) is None:
            written.append(to_device(made, stream.device_index))
            return written[-1]
        if made.untyped_storage().nbytes() > own.untyped_storage().nbytes():  # it was resized
            larger = to_device(made, stream.device_index).untyped_storage()
            aten.set_.source_Storage.redispatch(CPU, own, larger)
        if (made.shape, made.stride()) != (own.shape, own.stride()):
            place = own.untyped_storage(), made.storage_offset(), made.shape, made.stride()
            aten.set_.source_Storage_storage_offset.redispatch(CPU, own, *place)
        return own

    # In a capture nothing runs, so results are garbage until a replay.
    made = garbage_results(op, cpu_args, cpu_kwargs) if stream.capture else call()
    result = mapped(returned, made)
    action = partial(repeat, call, tensors(made)) if stream.capture else None
    submit(stream, name, accesses_of([t for t in given if t.is_cuda], written), action)
    if not tensors(result) and not written:  # such as `item`: the host has had its answer
        stream.finish_quietly()
    return result


def takes_tensor_for_number(op, args):
    """torch wraps the 2 of `x % 2` in a tensor, and unwraps it again for a kernel in Python."""
    return any(isinstance(args[at], int | float) for at in tensor_places(op) if at < len(args))


@cache
def tensor_places(op):
    return [at for at, each in enumerate(op._schema.arguments) if str(each.type) == "Tensor"]


def garbage_results(op, args, kwargs):
    metas = {id(t): t.to("meta") for t in tensors((args, kwargs))}
    originals = {id(metas[id(t)]): t for t in tensors((args, kwargs))}
    meta_args, meta_kwargs = mapped(lambda t: metas[id(t)], (args, kwargs))

    def real(meta):
        if (own := originals.get(id(meta))) is not None:
            return own if own.shape == meta.shape else own.resize_(meta.shape)
        result = torch.empty_strided(meta.shape, meta.stride(), dtype=meta.dtype, device="cpu")
        scramble(result.untyped_storage())
        return result

    return mapped(real, op(*meta_args, **meta_kwargs))


def repeat(call, outputs):
    for output, fresh in zip(outputs, tensors(call()), strict=True):
        output.copy_(fresh)


def empty(cpu_kernel, *args, device=None, pin_memory=None, **kwargs):
    on_gpu = device is not None and device.type == "cuda"
    if on_gpu and pin_memory:
        raise breach("only CPU tensors can be pinned")
    tensor = cpu_kernel.call_boxed(CPU, *args, device=torch.device("cpu"), **kwargs)
    if pin_memory and tensor.numel():
        PinnedBlock(tensor.untyped_storage())
    if not on_gpu:
        return tensor
    result = to_device(tensor, gpu_of(device))  # first, since it may not fit
    scramble(tensor.untyped_storage())
    return result


def copy(target, source, non_blocking=False):
    """Follows aten/src/ATen/native/cuda/Copy.cu."""
    if not target.numel():
        return target
    host = target if target.is_cpu else source if source.is_cpu else None
    stream = current_stream((target if source.is_cpu else source).device)
    other = current_stream(target.device) if host is None else stream
    pinned = host is not None and copies_in_place(target, source, host, non_blocking)
    later = pinned and non_blocking
    if host is not None and not (non_blocking and (pinned or host is source)):
        stream.synchronize("a copy between host and device")
    elif host is not None and not pinned and stream.capture:
        raise stream.capture.spoil("a copy from pageable RAM during a capture")
    ours, theirs = (as_device_sees(t) if t.is_cuda or later else t for t in (target, source))
    accesses = accesses_of(*([t] if t.is_cuda or later else [] for t in (source, target)))
    if other is not stream:  # between GPUs, torch orders the copy with both current streams
        stream.wait_stream(other)
    submit(stream, "copy_", accesses, partial(ours.copy_, theirs))
    if other is not stream:
        other.wait_stream(stream)
    elif host is not None and not (later or (non_blocking and host is source)):
        stream.finish_quietly()
    return target


def copies_in_place(target, source, host, non_blocking):
    """Whether the device reaches pinned RAM itself, with no pageable temporary between."""
    if not (block := block_of(host)):
        return False
    same_layout = target.stride() == source.stride() and aten.is_non_overlapping_and_dense(target)
    contiguous = target.is_contiguous() and source.is_contiguous()
    if target.shape == source.shape and (same_layout or contiguous):
        return True
    if host is target:
        return target.is_contiguous() and non_blocking
    if source.expand_as(target).is_contiguous():
        return True
    if block.is_pending(*span_of(source)):
        raise breach("the host gathers a strided pinned source that the device has yet to fill")
    return False


def attention(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    """Fused where CUDA's is, so that it takes as little memory. Only flash attention lets query
    heads share a KV head, and it takes neither a mask nor float32."""
    shared = q.shape[-3] != k.shape[-3] if options.get("enable_gqa") else False
    op, args = aten.scaled_dot_product_attention.default, (q, k, v, attn_mask, dropout_p, is_causal)
    if q.dim() != 4 or (shared and (attn_mask is not None or q.dtype == torch.float32)):
        return op.decompose(*args, **options)
    return run(op, "attention", *args, **options)


def install_device_guard():
    """torch's C++ gets and sets the current GPU through a guard. Ours is the CPU's, which does
    nothing, with four other entries in its vtable. This is the one part tied to an ABI."""

    def current(guard):
        return 1 | selected.gpu << 8  # a c10::Device: its type, and then its index

    def exchange(guard, device):
        before, selected.gpu = current(guard), device >> 8
        return before

    c10 = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"))
    guards = (ctypes.c_void_p * 2).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
    vtable = ctypes.string_at(ctypes.c_void_p.from_address(guards[0]).value, 8 * 40)
    methods = (ctypes.c_void_p * 40).from_buffer_copy(vtable)
    getter = ctypes.CFUNCTYPE(ctypes.c_uint16, ctypes.c_void_p)(current)
    setter = ctypes.CFUNCTYPE(ctypes.c_uint16, ctypes.c_void_p, ctypes.c_uint16)(exchange)
    # exchangeDevice, getDevice, setDevice and uncheckedSetDevice
    methods[1:5] = [ctypes.cast(each, ctypes.c_void_p) for each in (setter, getter, setter, setter)]
    guard = ctypes.c_void_p(ctypes.addressof(methods))
    _kept.extend((getter, setter, methods, guard))
    guards[1] = ctypes.addressof(guard)
    probe = torch.empty(0, device="cuda:1").new_tensor([])
    assert (probe.device.index, selected.gpu) == (1, 0), "the vtable has changed"


def install():
    def is_pinned(tensor, device=None):
        return isinstance(block_of(tensor), PinnedBlock)

    def pinned(tensor, device=None):
        return torch.empty_like(tensor, pin_memory=True).copy_(tensor)

    kernels = {
        ("copy_", "CUDA"): copy,
        ("scaled_dot_product_attention", "CUDA"): attention,
        ("is_pinned", "CPU"): is_pinned,
        ("_pin_memory", "CPU"): pinned,
    }
    for full in ("empty.memory_format", "empty_strided"):
        allocate = partial(empty, torch.library.get_kernel(f"aten::{full}", "CPU"))
        kernels[full, "CPU"] = kernels[full, "CUDA"] = allocate
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for qualified in torch._C._dispatch_get_all_op_names():
        space, full = qualified.split("::")
        name, _, overload = full.partition(".")
        has_own = has_kernel(qualified, "CPU") or has_kernel(qualified, "CUDA")
        if space == "aten" and (has_own or name in _COMPOSITES):
            op = getattr(getattr(aten, name), overload or "default")
            kernel = partial(op.redispatch, CPU) if name in _METADATA else partial(run, op, name)
            kernels.setdefault((full, "CUDA"), kernel)
    with warnings.catch_warnings(action="ignore"):  # that some override torch's
        for (full, key), kernel in kernels.items():
            _library.impl(full, kernel, key)
    install_device_guard()
    # Its own constructor cannot take a tensor that has passed through our `empty`.
    CausalBias.__new__ = lambda cls, *sizes: torch.empty(0).as_subclass(cls)
