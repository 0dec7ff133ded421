"""From the flags to the first message."""

import argparse
import re
from typing import NamedTuple

from .._text.template import Message
from .text import read_text

_TOPICS = ("assert", "while", "for", "try", "with", "del", "return", "raise", "global", "lambda")
_QUESTION = "Explain each statement in the reference above, with an example of each."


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
