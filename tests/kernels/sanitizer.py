"""Watches the Triton interpreter's loads and stores, for faults that it would otherwise hide."""

from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import torch
from triton.runtime import interpreter

from kvstream_torch._stream.arena import Chunk


class KernelFaultError(Exception):
    pass


def extent(tensor):
    last = sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


class Launch:
    def __init__(self, name, tensors):
        self.name = name
        self.extents = np.array([extent(tensor) for tensor in tensors if tensor.numel()])
        self.events = []  # (bytes, program, barriers so far, whether a store)
        self.barriers = 0

    def touch(self, pointers, mask, is_store):
        size = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
        active = np.broadcast_to(mask.data, pointers.data.shape).astype(bool)
        starts = np.unique(pointers.data[active].astype(np.int64))[:, None]
        inside = (starts >= self.extents[:, 0]) & (starts + size <= self.extents[:, 1])
        if not inside.any(1).all():
            raise KernelFaultError(f"{self.name}: out of bounds")
        if is_store and len(starts) < active.sum():
            raise KernelFaultError(f"{self.name}: two lanes store to one address")
        program = hash(tuple(interpreter.interpreter_builder.grid_idx))
        self.events.append(((starts + np.arange(size)).ravel(), program, self.barriers, is_store))

    def check_races(self):
        """A stored byte belongs to one program, and to one access between two barriers, since
        any thread of the program may run any lane."""
        stored = [event[0] for event in self.events if event[3]]
        if not stored:
            return
        lengths = [len(event[0]) for event in self.events]
        columns = [np.concatenate([event[0] for event in self.events])]
        columns += [np.repeat([event[i] for event in self.events], lengths) for i in (1, 2, 3)]
        kept = np.flatnonzero(np.isin(columns[0], np.concatenate(stored)))
        kept = kept[np.argsort(columns[0][kept], kind="stable")]
        address, program, barriers, is_store = (column[kept] for column in columns)
        again = np.diff(address) == 0
        if (again & (np.diff(program) != 0)).any():
            raise KernelFaultError(f"{self.name}: two programs on one address")
        if (again & (np.diff(barriers) == 0) & (is_store[1:] | is_store[:-1])).any():
            raise KernelFaultError(f"{self.name}: no barrier between two accesses")


@contextmanager
def sanitized():
    """Yields the list of launches. Chunks made inside count as memory that kernels may reach."""
    launches, chunks, builder = [], [], interpreter.InterpreterBuilder

    def around(owner, name, before, after=lambda: None):
        original = getattr(owner, name)

        def wrapper(self, *args, **kwargs):
            before(self, *args, **kwargs)
            result = original(self, *args, **kwargs)
            after()
            return result

        return patch.object(owner, name, wrapper)

    def begin(executor, *args, **kwargs):
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        launches.append(Launch(executor.fn.__name__, tensors + chunks))

    def load(_, pointers, mask, *rest, **more):
        launches[-1].touch(pointers, mask, False)

    def store(_, pointers, value, mask, *rest, **more):
        launches[-1].touch(pointers, mask, True)

    def barrier(_):
        launches[-1].barriers += 1

    with (
        around(interpreter.GridExecutor, "__call__", begin, lambda: launches[-1].check_races()),
        around(builder, "create_masked_load", load),
        around(builder, "create_masked_store", store),
        around(builder, "create_barrier", barrier),
        around(Chunk, "__init__", lambda _, ram, *parts: chunks.extend([ram, parts[2]])),
    ):
        yield launches
