"""CUDA graphs, imitated on a CPU.

A capture records torch's operators and our kernels with the very memory that they were given, and
changes nothing. A replay runs no other Python, so a stale address or a frozen number shows.
"""

import sys
from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kvstream_torch._hf import graphs
from kvstream_torch._stream import equal_rows
from kvstream_torch.kernels.backend import load_kernels
from kvstream_torch.kernels.cpu.threads import on_threads


def tensors(*values):
    return [value for value in tree_leaves(values) if torch.is_tensor(value)]


def seen_tolist(tensor, tolist=torch.Tensor.tolist):
    """On a GPU it begins with a copy, which is an operator. On a CPU no mode would see it."""
    tensor.any().item()
    return tolist(tensor)


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        call = partial(op, *args, **kwargs or {})
        if op._schema.is_mutable:
            self.calls.append(call)
            return (kwargs or {}).get("out", args[0])
        result = call()
        given = {tensor.untyped_storage().data_ptr() for tensor in tensors(args, kwargs)}
        if any(tensor.untyped_storage().data_ptr() not in given for tensor in tensors(result)):
            self.calls.append(partial(self.repeat, call, tensors(result)))
        return result

    @staticmethod
    def repeat(call, outputs):
        for output, fresh in zip(outputs, tensors(call()), strict=True):
            output.copy_(fresh)


class Graphs:
    """Counts captures and replays."""

    def __init__(self, monkeypatch):
        self.captures = self.replays = 0
        self.recording = None
        monkeypatch.setattr(graphs, "captures_on", lambda device: True)
        monkeypatch.setattr(graphs, "memory_pool", lambda: None)
        monkeypatch.setattr(graphs, "capture", self.capture)
        monkeypatch.setattr(equal_rows, "is_capturing", lambda device: bool(self.recording))
        monkeypatch.setattr(torch.Tensor, "tolist", seen_tolist)
        load_kernels("cpu")
        for name, module in list(sys.modules.items()):
            for key, value in vars(module).items() if ".kernels.cpu." in name else ():
                threaded = isinstance(value, partial) and value.func is on_threads
                if threaded or getattr(value, "__qualname__", "").startswith("step_kernel.<"):
                    monkeypatch.setattr(module, key, partial(self.launch, value))

    def launch(self, kernel, *args):
        return (
            self.recording.calls.append(partial(kernel, *args)) if self.recording else kernel(*args)
        )

    def capture(self, step, device, pool=None):
        self.captures += 1
        try:
            with Recording() as self.recording:
                return partial(self.replay, self.recording.calls), step()
        finally:
            self.recording = None

    @torch.inference_mode()
    def replay(self, calls):
        self.replays += 1
        for call in calls:
            call()
