"""The cost function: the memory that a model takes on a machine, with given sizes."""

import math
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch

from .._base.advice import shown_bytes
from .._base.options import Options
from .._hf.rows.shared import STEP_TOKENS
from .._hf.rows.slab import DRAFT_TOKENS
from .._stream.store import GROWTH
from ..kernels.layout import GROUP, MAX_QUERIES, round_up, sealed_groups
from .machine import Machine
from .shapes import Shapes
from .streams import StreamCost, reading_bytes, stream_cost
from .weights import Weights

_CHECKPOINTS = 4  # of its other layers, that a sequence needs to be resumed. More are a bonus
_KEPT_MARGIN = 1.05  # for a kept prompt's windows, tables and tokens


@dataclass(frozen=True)
class Sizes:
    context: int = 0  # tokens in the longest sequence
    rows: int = 0
    chunk: int = 0
    resident: int = 0
    ram: int = 0  # the limit on what running and kept sequences hold together
    reuse_ram: int = 0
    reuse_device: int = 0
    batch: int = 1  # sequences of `context` tokens that must fit at once
    spare: int = 0  # tokens that the rows can hold between them, beyond those
    drafts: bool = False  # there is room to check them
    copies_weights: bool = False

    @property
    def capacity(self) -> int:
        return self.batch * self.context + self.spare


class Cost(NamedTuple):
    """Bytes at the peak."""

    # On the device, which for a CPU is RAM:
    weights: int
    weight_copy: int
    prefill: int  # while one chunk is read
    decoding: int  # on top of that, since CUDA graphs keep their memory
    other_layers: int
    pools: int  # with the rows' tables and windows
    sketches: int  # of the running sequences
    kept_sketches: int  # beyond one sequence's, which keeps the room that it had while it ran
    # In RAM:
    pages: int
    checkpoints: int
    slack: int  # in chunks and groups that are not yet full

    @property
    def on_device(self) -> int:
        return sum(self) - self.in_ram

    @property
    def in_ram(self) -> int:
        return self.pages + self.checkpoints + self.slack


@dataclass(frozen=True)
class Job:
    shapes: Shapes
    weights: Weights
    machine: Machine
    dtype: torch.dtype
    options: Options  # with the `resident` of the sizes
    sizes: Sizes
    given: frozenset[str]  # the sizes that are not ours to choose
    overrun: float = 1.0  # how many times its predicted working memory a warm-up has taken

    def changed(self, **changes: Any) -> Self:
        """Takes sizes, `format`, and this class's own fields."""
        named = {
            each.name: changes.pop(each.name) for each in fields(Sizes) if each.name in changes
        }
        sizes, format = replace(self.sizes, **named), changes.pop("format", self.options.format)
        options = replace(self.options, resident=sizes.resident, format=format)
        return replace(self, sizes=sizes, options=options, **changes)

    @property
    def gpu(self) -> bool:
        return self.machine.device is not None

    @property
    def _groups(self) -> int:
        """In each layer, of a sequence of the whole context."""
        return sealed_groups(round_up(self.sizes.context, GROWTH))

    @cached_property
    def _streams(self) -> StreamCost:
        room = round_up(self.sizes.context, GROWTH)
        return stream_cost(
            self.shapes.streams, self.options, self.dtype, room, MAX_QUERIES, self.gpu
        )

    @cached_property
    def cost(self) -> Cost:
        shapes, sizes, streams = self.shapes, self.sizes, self._streams
        context, dtype = sizes.context, self.dtype
        groups = sizes.batch * self._groups + sizes.spare // GROUP
        records = shapes.draft_records(dtype) if sizes.drafts else 0
        kept_on_gpu = min(sizes.reuse_device, sizes.reuse_ram) if self.gpu else 0
        kept = -(-sizes.capacity // context) if sizes.reuse_ram else 0
        return Cost(
            weights=self.weights.bytes(dtype),
            weight_copy=self.weights.copied_bytes if sizes.copies_weights else 0,
            prefill=int(self.overrun * self._prefill_bytes()),
            decoding=int(self.overrun * self._decoding_bytes()),
            other_layers=sizes.rows * shapes.other_layers(context, dtype, MAX_QUERIES) + records,
            pools=sizes.rows * streams.row,
            sketches=groups * streams.group_device,
            kept_sketches=max(kept_on_gpu - self.kept_sketch_bytes, 0),
            pages=groups * streams.group_ram,
            checkpoints=kept * _CHECKPOINTS * shapes.other_layers(context, dtype),
            slack=streams.slack_ram,
        )

    def _prefill_bytes(self) -> int:
        """One chunk at a time, however many rows there are. It works on a copy of its state."""
        shapes, dtype, context = self.shapes, self.dtype, self.sizes.context
        chunk = min(self.sizes.chunk, context)
        layers = (reading_bytes(s, self.options, dtype, chunk, context) for s in {*shapes.streams})
        peak = shapes.activations(chunk, context, dtype, self.gpu, max(layers, default=0))
        return peak + shapes.other_layers(context, dtype) + self.weights.unpacking_bytes(dtype)

    def _decoding_bytes(self) -> int:
        drafted = (DRAFT_TOKENS if self.shapes.mixers else STEP_TOKENS) * self.sizes.drafts
        scratch = drafted * self._streams.step // MAX_QUERIES
        return max(self.sizes.rows, drafted) * self.shapes.step_bytes(self.dtype) + scratch

    @property
    def totals(self) -> tuple[int, int]:
        """On the GPU, and in RAM."""
        cost = self.cost
        return (cost.on_device, cost.in_ram) if self.gpu else (0, cost.on_device + cost.in_ram)

    @property
    def sequence_ram(self) -> int:
        """The part of that RAM which counts against `sizes.ram`."""
        return self.cost.in_ram + (0 if self.gpu else self.cost.sketches)

    @property
    def kept_sketch_bytes(self) -> int:
        """What one sequence of the whole context counts against `sizes.reuse_device`."""
        return int(_KEPT_MARGIN * self._groups * self._streams.group_device)

    @property
    def kept_prompt_bytes(self) -> int:
        """And against `sizes.reuse_ram`."""
        one = self.changed(batch=1, spare=0).cost
        return int(_KEPT_MARGIN * (one.pages + one.checkpoints + one.sketches))

    @property
    def ram_left(self) -> float:
        """What the machine has for sequences."""
        return self.machine.ram - self.totals[1] + self.sequence_ram

    @property
    def fits(self) -> bool:
        on_device = self.totals[0] <= (self.machine.device or 0)
        return on_device and self.sequence_ram <= min(self.ram_left, self.sizes.ram)

    @property
    def weights_fit(self) -> bool:
        limit = self.machine.ram if self.machine.device is None else self.machine.device
        return self.cost.weights <= limit

    @property
    def summary(self) -> str:
        """What was chosen and what it holds, in one line."""
        sizes = self.sizes
        held = f"{sizes.context:,} tokens in a request"
        if sizes.rows > 1:
            held += f", {sizes.rows} requests at once with {sizes.capacity:,} between them"
        parts = [held, f"chunks of {sizes.chunk:,}, pools of {sizes.resident:,}"]
        if not sizes.drafts and "drafts" not in self.given:
            parts.append("no room for drafts")
        if math.isfinite(self.machine.ram) or "ram" in self.given:
            kept = f", {shown_bytes(sizes.reuse_ram)} of it for kept prompts"
            parts.append(f"up to {shown_bytes(sizes.ram)} of RAM{kept if sizes.reuse_ram else ''}")
        if self.gpu:
            kept = f", {shown_bytes(min(sizes.reuse_device, sizes.reuse_ram))} of it for them"
            parts.append(
                f"{shown_bytes(self.totals[0])} of the GPU{kept if sizes.reuse_ram else ''}"
            )
        return f"memory: {'; '.join(parts)}"
