"""The memory at hand."""

from typing import Any, NamedTuple, Self

import torch

from .._base.ram import available_ram, held_ram
from .._hf.support import layer_devices

USABLE = 0.95  # of a GPU; the driver and the allocator's gaps take the rest
_USABLE_OF_FREE = 0.8  # at least, since weights that nearly fill a card have shown that they fit


class Machine(NamedTuple):
    """Usable bytes, those that loaded weights and this process's sequences take among them."""

    device: int | None  # None when the model runs in RAM
    ram: float  # infinite where the system does not say

    @classmethod
    def here(cls, model: Any, device: torch.device, held: int) -> Self:
        """`held` is the bytes of weights that are loaded. Layers on several GPUs use them all."""
        ram = available_ram() / tensor_parallel_ranks(model) + held_ram()
        if device.type != "cuda":
            return cls(None, ram + held)
        gpus = {each for each in layer_devices(model).values() if each.type == "cuda"} or {device}
        free = sum(map(_free_bytes, gpus))
        return cls(int(max(USABLE * (held + free), held + _USABLE_OF_FREE * free)), ram)

    def agreed(self, model: Any, held: int) -> Self:
        """The least that any tensor-parallel rank has beside its weights, so that all choose alike
        and make the same passes. Every rank must call this."""
        if tensor_parallel_ranks(model) == 1:
            return self
        mesh, gpu = model._device_mesh, self.device is not None
        own = [(self.device or 0) - held * gpu, self.ram - held * (not gpu)]
        least = torch.tensor(own, dtype=torch.float64, device=model.device)
        group = mesh.get_group("tp" if mesh.ndim > 1 else None)
        torch.distributed.all_reduce(least, torch.distributed.ReduceOp.MIN, group)
        device, ram = least.tolist()
        return type(self)(int(device) + held, ram) if gpu else type(self)(None, ram + held)


def tensor_parallel_ranks(model: Any) -> int:
    return getattr(model, "tp_size", None) or 1


def _free_bytes(gpu: torch.device) -> int:
    cached = torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu)
    return torch.cuda.mem_get_info(gpu)[0] + cached
