"""One answer: a call of `generate` whose tokens become text as they arrive."""

import time
from collections.abc import Callable, Sequence
from threading import Event
from typing import Any

import torch
from torch import Tensor

_GREEDY_BELOW = 1e-5  # a lower temperature picks the top token too, until the logits overflow
_INCOMPLETE = "\ufffd"  # what the first bytes of a character decode to
_LOOK_BACK = 8  # tokens of a prompt in which to find a whole character


class Answer:
    """A streamer and a stopping criterion for `generate`. `emit` gets each piece of text once it
    is final: it holds no part of a character, and nothing that may yet become a stop string.

    `follows` is a text's tokens that the answer continues, which decide on its leading space.
    """

    def __init__(
        self,
        tokenizer: Any,
        emit: Callable[[str], object] | None = None,
        stops: Sequence[str] = (),
        follows: Sequence[int] = (),
    ) -> None:
        self.tokenizer, self.emit, self.stops = tokenizer, emit, stops
        self.text = ""
        self.token_ids: list[int] = []
        self.times: list[float] = []  # when each token came
        self.cancelled = Event()  # any thread may set it
        self.met_stop = False
        self._prompt_seen = False
        self._withheld = ""
        # Tokenizers decode a token by its neighbours, so the window begins with some old ones.
        endings = (list(follows[-count:]) for count in range(1, _LOOK_BACK + 1))
        whole = (ids for ids in endings if self._decode(ids)[:1] not in ("", _INCOMPLETE))
        self._window = next(whole, []) if follows else []
        self._old_tokens = len(self._window)
        self._old_text = self._decode(self._window) if self._window else ""

    @torch.inference_mode()
    def generate(
        self, model: Any, prompt: list[int], most: int, temperature: float, **more: Any
    ) -> None:
        """`more` goes to `generate`, and overrides the checkpoint's own settings."""
        ids = torch.tensor([prompt], device=model.device)
        sampling = {"temperature": float(temperature)} if samples(temperature) else {}
        model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=most,
            do_sample=bool(sampling),
            num_beams=1,
            num_return_sequences=1,
            use_cache=True,
            cache_implementation=None,
            pad_token_id=self.tokenizer.pad_token_id or self.tokenizer.eos_token_id,
            streamer=self,
            stopping_criteria=[self],
            **sampling | more,
        )

    @property
    def tokens_per_second(self) -> float | None:
        """From the first token on, since that one waits for the prompt. None for too few."""
        times = self.times
        return (len(times) - 1) / (times[-1] - times[0]) if len(times) > 1 else None

    def put(self, ids: Tensor) -> None:
        if not self._prompt_seen:
            self._prompt_seen = True
            return
        for token in ids.flatten().tolist():
            if not self.met_stop:
                self.times.append(time.perf_counter())
                self.token_ids.append(token)
                self._window.append(token)
                self._release(self._new_text(last=False), last=False)

    def end(self) -> None:
        if not self.met_stop:
            self._release(self._new_text(last=True), last=True)

    def __call__(self, ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        return torch.full((len(ids),), self.met_stop or self.cancelled.is_set(), device=ids.device)

    def _new_text(self, last: bool) -> str:
        new = self._decode(self._window)[len(self._old_text) :]
        if not new or (new.endswith(_INCOMPLETE) and not last):
            return ""
        del self._window[: self._old_tokens]
        self._old_tokens, self._old_text = len(self._window), self._decode(self._window)
        return new

    def _release(self, new: str, last: bool) -> None:
        text = self._withheld + new
        if found := [at for stop in self.stops if (at := text.find(stop)) >= 0]:
            end, self.met_stop = min(found), True
        elif last:
            end = len(text)
        else:
            starts = range(len(text))
            opened = (at for at in starts for stop in self.stops if stop.startswith(text[at:]))
            end = next(opened, len(text))
        self._withheld = text[end:]
        if end:
            self.text += text[:end]
            if self.emit:
                self.emit(text[:end])

    def _decode(self, ids: list[int]) -> str:
        return str(
            self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        )


def samples(temperature: float) -> bool:
    return temperature >= _GREEDY_BELOW
