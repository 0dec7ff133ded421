"""A model answering prompts, from a cache that keeps whatever they have in common."""

import argparse
import time
from dataclasses import dataclass
from typing import Any

import torch
from transformers import TextStreamer

from .._hf.cache import StreamingCache
from .models import cache_keyword, stepper
from .output import note, printable, progress
from .prompts import shared_prefix


@dataclass(frozen=True)
class Answer:
    text: str
    token_ids: list[int]
    tokens_per_second: float | None  # None for an answer too short to time


class Conversation:
    def __init__(
        self, model: Any, tokenizer: Any, cache: StreamingCache, args: argparse.Namespace
    ) -> None:
        self.model, self.tokenizer, self.cache, self.args = model, tokenizer, cache, args
        self.held = [] if cache.tokens is None else cache.tokens[0].tolist()

    def read(self, tokens: list[int], pause: int, save_to: str | None) -> None:
        """Prefills all but the last token. It ends a chunk at `pause` whether or not it saves
        there, so that a plain run, a saving run and a resumed run give the same bits."""
        self._rewind(shared_prefix(self.held, tokens[:-1]))
        with progress("prefill", len(tokens) - 1 - len(self.held)) as bar:
            self._prefill(tokens[:pause], bar)
            if save_to:
                self.cache.save(save_to)
            self._prefill(tokens[:-1], bar)

    def _rewind(self, length: int) -> None:
        if length < len(self.held) and len(self.cache.streams) < len(self.cache.layers):
            note("note: the template rewrote an earlier turn, so this model reads it all again")
            self.cache.reset()
            length = 0
        elif length < len(self.held):
            self.cache.crop(length - len(self.held))
        del self.held[length:]

    def _prefill(self, tokens: list[int], bar: Any) -> None:
        feed = stepper(self.model, self.cache)
        for start in range(len(self.held), len(tokens), self.args.prefill_chunk):
            chunk = tokens[start : start + self.args.prefill_chunk]
            feed(chunk)
            self.held += chunk
            bar.update(len(chunk))

    def answer(self, tokens: list[int], most: int) -> Answer:
        ids = torch.tensor([tokens], device=self.model.device)
        streamer = _Streamer(self.tokenizer, silent=self.args.json)
        sampling = {"temperature": self.args.temperature} if self.args.temperature > 1e-5 else {}
        output = self.model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=most,
            do_sample=bool(sampling),
            num_beams=1,
            use_cache=True,
            cache_implementation=None,
            pad_token_id=self.tokenizer.pad_token_id or self.tokenizer.eos_token_id,
            streamer=streamer,
            **sampling | {cache_keyword(self.model): self.cache},
        )
        new = output[0, len(tokens) :].tolist()
        self.held = (tokens + new)[: self.cache.get_seq_length()]
        text = self.tokenizer.decode(new, skip_special_tokens=True)
        return Answer(text, new, streamer.tokens_per_second())


class _Streamer(TextStreamer):
    def __init__(self, tokenizer: Any, silent: bool) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.silent = silent
        self.times: list[float] = []

    def put(self, value: Any) -> None:
        self.times.append(time.perf_counter())
        super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        if not self.silent:
            print(printable(text), end="\n" if stream_end else "", flush=True)

    def tokens_per_second(self) -> float | None:
        """From the first new token on, since that one waits for the kernels to load."""
        times = self.times[1:]
        return (len(times) - 1) / (times[-1] - times[0]) if len(times) > 1 else None
