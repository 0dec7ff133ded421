"""`torch.cuda`, over the simulated GPUs. `torch.cuda.graph` remains torch's own."""

import weakref
from types import SimpleNamespace

import torch

from . import streams
from .graphs import CUDAGraph, pool_handle
from .memory import accounts, block_of
from .state import GPUS, SHARED_BYTES, card, selected
from .streams import Event, Stream, StreamContext, gpu_of

_IDLE = "_lazy_init", "init", "empty_cache", "manual_seed", "manual_seed_all", "set_rng_state"
gpu_generators = weakref.WeakValueDictionary()  # by their C++ address


class DeviceContext:
    def __init__(self, device):
        self.idx = gpu_of(device)

    def __enter__(self):
        self.before, selected.gpu = selected.gpu, self.idx

    def __exit__(self, *error):
        selected.gpu = self.before


class Generator(torch.Generator):
    """A CPU generator that may call itself a GPU's."""

    def __new__(cls, device="cpu"):
        self = super().__new__(cls)
        self._device = torch.device(device)
        if self._device.type == "cuda":
            gpu_generators[self._cdata] = self
        return self

    def __init__(self, device="cpu"):
        pass

    @property
    def device(self):
        return self._device


def capability(device=None):
    return divmod(int(card.target[3:]), 10) if card.target.startswith("sm_") else (9, 0)


def properties(device=None):
    """An RTX 4090's, but for the size and the target."""
    major, minor = capability()
    return SimpleNamespace(
        name="Simulated GPU",
        major=major,
        minor=minor,
        total_memory=card.size,
        multi_processor_count=128,
        shared_memory_per_block_optin=SHARED_BYTES[card.target],
        memory_clock_rate=10_501_000,
        memory_bus_width=384,
    )


def account(device=None):
    return accounts[gpu_of(device)]


def cloned(storage):
    """For `deepcopy`, which would ask for CUDA's allocator."""
    whole = torch.empty(0, dtype=torch.uint8, device=storage.device)
    return whole.set_(storage, 0, (storage.nbytes(),), (1,)).clone().untyped_storage()


def record_stream(tensor, stream):
    block_of(tensor).recorded = True


def nothing(*args, **kwargs):
    pass


def install():
    vars(torch.cuda).update(
        dict.fromkeys(_IDLE, nothing),
        is_available=lambda: True,
        is_initialized=lambda: True,
        is_bf16_supported=lambda including_emulation=True: (
            including_emulation or capability() >= (8, 0)
        ),
        device_count=lambda: GPUS,
        current_device=lambda: selected.gpu,
        set_device=lambda device: setattr(selected, "gpu", gpu_of(device)),
        device=DeviceContext,
        get_device_properties=properties,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        mem_get_info=lambda device=None: (max(card.size - account(device).reserved, 0), card.size),
        memory_allocated=lambda device=None: account(device).allocated,
        memory_reserved=lambda device=None: account(device).reserved,
        max_memory_allocated=lambda device=None: account(device).peak,
        max_memory_reserved=lambda device=None: account(device).peak_reserved,
        reset_peak_memory_stats=lambda device=None: account(device).reset_peaks(),
        synchronize=streams.synchronize,
        set_sync_debug_mode=lambda mode: setattr(selected, "forbids_waits", mode in ("error", 2)),
        Stream=Stream,
        Event=Event,
        stream=StreamContext,
        set_stream=streams.set_stream,
        current_stream=streams.current_stream,
        default_stream=lambda device=None: streams.defaults[gpu_of(device)],
        CUDAGraph=CUDAGraph,
        graph_pool_handle=pool_handle,
        is_current_stream_capturing=lambda: streams.current_stream().capture is not None,
    )
    torch.accelerator.empty_host_cache = torch._C._host_emptyCache = nothing
    torch.Stream, torch.Event, torch.Generator = Stream, Event, Generator
    torch.UntypedStorage.clone, torch.Tensor.record_stream = cloned, record_stream
