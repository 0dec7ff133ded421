"""A library apart from any engine, and sequences to give it."""

import threading
from dataclasses import replace

import torch
from torch.nn.functional import pad

from kvstream_torch import StreamingCache
from kvstream_torch._base.options import Options
from kvstream_torch._hf.identity import ModelState
from kvstream_torch._reuse.library import Library
from tests.helpers import same_bits
from tests.hf.models import logits

PATIENCE = 60  # seconds, which only a failing test waits


class Keeper:
    """It polls and is woken, as the engine is."""

    def __init__(self, model, folder=None, ram="1g", device="1g", **options):
        self.model, self.options, self.woken = model, options, threading.Event()
        self.library = Library(model, Options.parse(**options), ram, device, folder, "1g")
        self.library.wake = self.woken.set
        self._state = ModelState(model)

    def scope(self, tenant=""):
        return self.library.scope(self._state, "", tenant=tenant)

    def read(self, ids):
        """The snapshots after those ids, and the checkpoints if the model needs them."""
        cache = StreamingCache(self.model, **self.options)
        logits(self.model, cache, ids.to(self.model.device), ids.shape[1])
        contents = cache.contents
        checkpoints = {ids.shape[1]: contents.checkpoint()} if contents.needs_checkpoints else None
        return contents.snapshots()[0], checkpoints

    def keep(self, ids, tenant=""):
        self.library.keep(self.scope(tenant), ids[0].int().numpy(), *self.read(ids))

    def find(self, ids, tenant=""):
        return self.outcome(self.library.look_up(self.scope(tenant), ids[0].int().numpy()))

    def outcome(self, pending):
        while (result := pending.poll()) is None:
            self._sleep()
        return result

    def settle(self):
        self.library.tend()
        while self.library.busy:
            self._sleep()
            self.library.tend()

    def _sleep(self):
        assert self.woken.wait(PATIENCE)
        self.woken.clear()


def contents_of(snapshots):
    """Copies of every tensor, with the sketch."""
    tensors = []
    for snapshot in snapshots.values():
        data, pages = snapshot.on_host(), len(snapshot.groups) * snapshot.layout.group_pages
        data = replace(data, history=pad(data.history, (0, pages - data.history.shape[-1])))
        tensors += [part for part in vars(data).values() if isinstance(part, torch.Tensor)]
        tensors += [part for group in snapshot.groups for part in (group.pages, group.digest)]
    return [tensor.to("cpu", copy=True).nan_to_num() for tensor in tensors]


def all_same(ours, theirs):
    return len(ours) == len(theirs) > 0 and all(map(same_bits, ours, theirs))
