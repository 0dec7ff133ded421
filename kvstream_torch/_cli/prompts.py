"""From the flags to the first message, and from messages to tokens."""

import argparse
import re
from typing import Any, NamedTuple

from jinja2 import TemplateError

from .text import read_text

Message = dict[str, str]

_TOPICS = ("assert", "while", "for", "try", "with", "del", "return", "raise", "global", "lambda")
_QUESTION = "According to the reference above, what does a break statement do inside a while loop?"
_UNSETTLED = 2  # a document's last tokens can merge with whatever follows it


class Prompt(NamedTuple):
    document: str  # the part that a saved cache holds
    question: str = ""

    @property
    def text(self) -> str:
        return f"{self.document.rstrip()}\n\n{self.question}" if self.question else self.document

    @property
    def message(self) -> Message:
        return {"role": "user", "content": self.text}


def given_texts(args: argparse.Namespace) -> tuple[str | None, str | None]:
    """The texts of --prompt-file and --prompt."""
    if args.prompt is not None:
        if not args.prompt.strip():
            raise ValueError("the prompt is empty; give --prompt some text, or leave it out")
        if re.search("[\ud800-\udfff]", args.prompt):
            raise ValueError("--prompt is not valid UTF-8; use --prompt-file with --encoding")
    document = None if args.prompt_file is None else read_text(args.prompt_file, args.encoding)
    return document, args.prompt


def example_prompt() -> Prompt:
    from pydoc_data.topics import topics

    return Prompt("\n".join(topics[name] for name in _TOPICS), _QUESTION)


class Template:
    def __init__(self, tokenizer: Any, raw: bool) -> None:
        self.tokenizer, self.raw = tokenizer, raw

    def tokens(self, messages: list[Message]) -> list[int]:
        return self._encode(self._render(messages))

    def document_end(self, prompt: Prompt) -> int:
        """How many of the prompt's tokens would be the same under any other question."""
        text = self._render([prompt.message])
        document = prompt.document.strip()
        tokens, start = self._encode(text), text.rfind(prompt.text.strip())
        if start < 0:  # the template rewrote it
            return len(tokens) - 1
        head = self._encode(text[: start + len(document)])
        return shared_prefix(head[:-_UNSETTLED], tokens[:-1])

    def _render(self, messages: list[Message]) -> str:
        if self.raw:
            return messages[0]["content"]
        render = self.tokenizer.apply_chat_template
        try:
            return str(render(messages, tokenize=False, add_generation_prompt=True))
        except TemplateError as error:
            raise ValueError(f"the model's chat template refuses the messages: {error}") from None

    def _encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=self.raw))


def shared_prefix(a: list[int], b: list[int]) -> int:
    return next(
        (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b))
    )
