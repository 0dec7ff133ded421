"""What one pass does with its packed tokens, worked out once for all layers."""

from collections.abc import Sequence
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


@dataclass(eq=False)
class PassPlan:
    feeds: list[Feed]
    tokens: int  # with the idle ones that pad it to a captured size
    steps: dict[torch.device, list[PackedStep]]  # the rows of one token, then the drafts
    chunks: list[Feed]
    replayable: bool  # a CUDA graph may stand for its `attend` calls
    attended: set[int] = field(default_factory=set)  # layers

    @property
    def pasts(self) -> list[int]:
        return [feed.past for feed in self.feeds]
