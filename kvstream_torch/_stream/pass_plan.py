"""What one pass does with its packed tokens, worked out once for all layers."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from .._base.options import Options
from .._base.tensors import on_device
from ..kernels.buffers import Step
from .prefill import PromptChunk


class Feed(NamedTuple):
    """One row's part in a pass."""

    row: int
    start: int  # where its tokens begin among the pass's
    tokens: int
    past: int  # the cells that it had before
    prompt_length: int
    causal: int = 1  # its last tokens whose output is read, and which no later token may sway

    def entry(self, width: int) -> list[int]:
        """As `Step.entries` has it. A draft shorter than `width` ends in absent tokens."""
        return [self.row, *(self.past + min(token, self.tokens) for token in range(width + 1))]

    def chunk(self, options: Options) -> PromptChunk:
        return PromptChunk.of(options, self.row, self.past, self.tokens, self.prompt_length)


class PackedStep:
    """A step on one device, and the way between packed tokens and its [entries, tokens]."""

    def __init__(self, feeds: Sequence[Feed], step: Step, padded: bool = False) -> None:
        self.step, self.shape = step, (len(step.entries), step.entries.shape[1] - 2)
        (count, width), first = self.shape, feeds[0].start if feeds else 0
        in_order = padded or all(
            f[1:3] == (first + at * width, width) for at, f in enumerate(feeds)
        )
        self.span = slice(first, first + count * width) if in_order else None
        if not in_order:
            device = step.entries.device
            read = [f.start + min(token, f.tokens - 1) for f in feeds for token in range(width)]
            real = [at * width + token for at, f in enumerate(feeds) for token in range(f.tokens)]
            self._read, self._real = (on_device(n, device, torch.int64) for n in (read, real))
            self._written = self._read[self._real]

    def gather(self, packed: Tensor) -> Tensor:
        """[tokens, heads, size] to [entries, width, heads, size]: a view, if they lie in order."""
        return packed[self.span or self._read].unflatten(0, self.shape)

    def scatter(self, gathered: Tensor, packed: Tensor) -> None:
        if not self.span:
            packed.index_copy_(0, self._written, gathered.flatten(0, 1)[self._real])


class StepPlanner:
    """Steps of one width are the beginning of one tensor, which never moves."""

    def __init__(self, devices: Collection[torch.device], rows: int) -> None:
        self._devices, self._rows = devices, rows
        self._known: dict[tuple[torch.device, int, int], Step] = {}  # by entries and width

    @torch.inference_mode()
    def steps(
        self, feeds: list[Feed], pad_to: int | None, width: int
    ) -> dict[torch.device, list[PackedStep]]:
        """Unless the pass is padded, drafts take a step of their own, or one of them would widen
        every row's scratch."""
        shapes = [(feeds, pad_to or 0, width)]
        if not pad_to:
            kinds = [f for f in feeds if f.tokens == 1], [f for f in feeds if f.tokens > 1]
            shapes = [(own, len(own), max(f.tokens for f in own)) for own in kinds if own]
        return {
            device: [PackedStep(s[0], self._step(device, *s), bool(pad_to)) for s in shapes]
            for device in self._devices
        }

    def _step(self, device: torch.device, feeds: list[Feed], count: int, width: int) -> Step:
        known, whole = self._known, (device, self._rows, width)
        if whole not in known:
            known[whole] = Step(
                torch.zeros(self._rows, 2 + width, dtype=torch.int32, device=device)
            )
        if (step := known.get((device, count, width))) is None:
            step = known[device, count, width] = Step(known[whole].entries[:count])
        lines = [feed.entry(width) for feed in feeds] + [[0] * (2 + width)] * (count - len(feeds))
        step.entries.copy_(on_device(lines, device, torch.int32))
        return step


@dataclass(eq=False)
class PassPlan:
    feeds: list[Feed]
    chunks: list[Feed]  # those of them that are read as prefill
    tokens: int = 0  # with the absent ones that pad it to a captured size
    steps: dict[torch.device, list[PackedStep]] = field(default_factory=dict)  # for the others
    replayable: bool = False  # a CUDA graph may stand for its `attend` calls
    attended: set[int] = field(default_factory=set)  # layers
