"""From messages to tokens. Only the template writes control tokens: a user's text stays text."""

import inspect
import re
import secrets
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

from jinja2 import TemplateError

from .decoder import special_tokens

Message = dict[str, Any]

_UNSETTLED = 2  # a document's last tokens can merge with whatever follows it
# Where a user's text spells a control token, this goes inside it. So the template does not take
# it for a marker, and the prompt is tokenised in pieces that part there. It survives any escaping.
_SEAM = f"{secrets.randbits(128):039}"


class Template:
    """With `raw`, the first message is the whole prompt, and may spell control tokens.
    `prelude` is Jinja that runs before the model's chat template. `markers` are strings that the
    template must not find in a text, beside the tokenizer's control tokens."""

    def __init__(
        self, tokenizer: Any, raw: bool = False, prelude: str = "", markers: Sequence[str] = ()
    ) -> None:
        self.tokenizer, self.raw = tokenizer, raw
        self._prelude, self._markers = prelude, markers

    def tokens(self, messages: Sequence[Message]) -> list[int]:
        if self.raw:
            return text_tokens(self.tokenizer, messages[0]["content"])
        return self.encode(self.prompt(messages))

    def prompt(
        self,
        messages: Sequence[Message],
        tools: Sequence[dict[str, Any]] = (),
        variables: Mapping[str, Any] | None = None,
    ) -> list[str]:
        """Its pieces, for `encode`. A last message from the assistant is left open."""
        open_field = continued_field(last := messages[-1])
        if last["role"] == "assistant" and not (open_field or last.get("tool_calls")):
            messages = messages[:-1] or messages
        return self._pieces(messages, tools, variables or {}, open_field)

    def encode(self, pieces: Sequence[str]) -> list[int]:
        """A later piece is tokenised after a line end, or SentencePiece would give it a space."""
        encode = partial(self.tokenizer.encode, add_special_tokens=False)
        tokens, line_end = list(encode(pieces[0])), encode("\n")
        for piece in pieces[1:]:
            after = encode(f"\n{piece}")
            is_apart = after[: len(line_end)] == line_end
            tokens += after[len(line_end) :] if is_apart else encode(piece)
        return tokens

    def text(self, messages: Sequence[Message], tools: Sequence[dict[str, Any]]) -> str:
        """A finished conversation, as the template writes it."""
        return self._render(messages, tools)

    def document_end(self, document: str, content: str) -> int:
        """How many tokens of a user's message, which begins with `document`, would be the same
        under any other question."""
        tokens = self.tokens([{"role": "user", "content": content}])
        alone = [{"role": "user", "content": document.rstrip()}]
        try:
            if self.raw:
                head = self.tokens(alone)
            else:
                head = self.encode(self._pieces(alone, (), {}, "content"))
        except ValueError:  # the template rewrote it
            return len(tokens) - 1
        return shared_prefix(head[:-_UNSETTLED], tokens[:-1])

    @property
    def source(self) -> str:
        templates = self.tokenizer.chat_template or ""
        return "\n".join(templates.values()) if isinstance(templates, dict) else str(templates)

    def _pieces(
        self,
        messages: Sequence[Message],
        tools: Sequence[dict[str, Any]],
        variables: Mapping[str, Any],
        open_field: str | None,
    ) -> list[str]:
        parameters = inspect.signature(self.tokenizer.apply_chat_template).parameters
        reserved = {*parameters, "self", "messages", "conversations"} - {"documents"}
        if taken := sorted(reserved & variables.keys()):
            raise ValueError(f"the template's variables may not set {', '.join(taken)}")
        messages, tools, variables = self._seamed([messages, tools, dict(variables)])
        ending = {"add_generation_prompt": not open_field}
        continued = {"continue_final_message": open_field or False}
        return self._render(messages, tools, **variables, **ending, **continued).split(_SEAM)

    def _render(
        self, messages: Sequence[Message], tools: Sequence[dict[str, Any]], /, **arguments: Any
    ) -> str:
        given, apply = list(tools) or None, self.tokenizer.apply_chat_template
        try:
            if self._prelude:
                source = self.tokenizer.get_chat_template(tools=given)
                arguments["chat_template"] = self._prelude + source
            return str(apply(list(messages), tools=given, tokenize=False, **arguments))
        except (TemplateError, TypeError, ValueError, LookupError, AttributeError) as error:
            cause = str(error).replace(_SEAM, "").partition("Final message to continue")[0][:500]
            raise ValueError(f"the model's chat template refuses the messages: {cause}") from None

    def _seamed(self, given: Any) -> Any:
        """transformers' `sanitize_control_tokens` is no use here: it leaves keys alone, lets the
        template cut a message at a marker that it mentions, and is missing from older releases."""
        if isinstance(given, dict):
            return {self._seamed(key): self._seamed(value) for key, value in given.items()}
        if isinstance(given, list | tuple):
            return list(map(self._seamed, given))
        if not isinstance(given, str) or not self._control.search(given):
            return given
        places = {0, len(given)}
        for found in self._control.finditer(given):
            if len(found[1]) == 1:
                raise ValueError(f"the text holds the control token {found[1]!r}; remove it")
            places.add(found.end(1) - 1)
        return _SEAM.join(given[start:end] for start, end in pairwise(sorted(places)))

    @cached_property
    def _control(self) -> re.Pattern[str]:
        """The special tokens, and the other added ones that the template writes. Of those that
        begin at one place it finds the shortest, whose seam parts the others too."""
        source = self._prelude + self.source
        named = getattr(self.tokenizer, "chat_control_tokens", None) or ()
        written = (each for each in self.tokenizer.get_added_vocab() if each[1:] and each in source)
        tokens = {*special_tokens(self.tokenizer).values(), *named, *written, *self._markers}
        options = sorted(filter(str.strip, tokens), key=len)
        starts = "|".join({re.escape(token[0]) for token in options}) or "(?!)"
        return re.compile(f"(?=(?:{starts}))(?=({'|'.join(map(re.escape, options))}))")


def continued_field(last: Message) -> str | None:
    """The field of a conversation's last message that the answer continues, if any."""
    if last["role"] != "assistant" or last.get("tool_calls"):
        return None
    return next(filter(last.get, ("content", "reasoning_content")), None)


def text_tokens(tokenizer: Any, text: str) -> list[int]:
    """A text that begins with the BOS token gets no second one."""
    tokens, bos = list(tokenizer.encode(text)), tokenizer.bos_token
    if bos and text.startswith(bos) and tokenizer.encode("")[:1] == [tokenizer.bos_token_id]:
        del tokens[0]
    return tokens


def shared_prefix(a: list[int], b: list[int]) -> int:
    return next(
        (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b))
    )
