"""One model's chats: from a request to its prompt, and to how its answers are read."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

from ..._text.decoder import special_tokens
from ..._text.template import Template, continued_field
from ..errors import ApiError, blaming
from ..length import refuse_if_huge
from ..protocol import ChatRequest
from .calls import HARMONY
from .channels import ChannelReader
from .effort import effort_variables
from .fitting import Fitting
from .history import conversation
from .markers import MarkerReader
from .reader import Reader, Reading
from .rules import ReplyRules
from .style import Style
from .tools import Describer

_ENDING = 256  # characters of a prompt, in which to look for a marker


class ChatPrompt(NamedTuple):
    tokens: list[int]
    continued: str | None  # the field of the last message that the answer continues
    ending: str  # its last characters, but for spaces


class Answering(NamedTuple):
    reader: Callable[..., Reader]  # given where to emit
    marks: dict[int, str]  # the tokens that the reader must see
    grammar: str | None


class Chats:
    def __init__(self, tokenizer: Any, name: str, context: int) -> None:
        self._tokenizer, self._name, self._context = tokenizer, name, context
        self.style = style = Style.of(tokenizer)
        markers = style.thinking[:2] if style.thinking else ()
        self._template = Template(tokenizer, prelude=style.prelude, markers=markers)
        self._fitting = cache(partial(Fitting, self._template, style))
        self._describer = cache(partial(Describer, self._template))
        added = tokenizer.get_added_vocab()
        ends = style.calls.ends if style.calls else ()
        self.turn_ends = frozenset(added[end] for end in ends if end in added)

    def prompt(self, request: ChatRequest) -> ChatPrompt:
        self._check(request)
        turns, effort = conversation(request.messages, self.style), request.reasoning_effort
        variables = effort_variables(self._template, effort) if effort else {}
        variables |= request.chat_template_kwargs or {}
        with blaming("tools"):
            tools = self._describer().described(request.listed_tools) if request.tools else []
        with blaming("messages"):
            turns = self._fitting(bool(tools)).fitted(turns, variables)
            pieces = self._template.prompt(turns, tools, variables)
        text = "".join(pieces)
        refuse_if_huge(self._tokenizer, text, self._context, "messages")
        ending = text[-_ENDING:].rstrip()
        return ChatPrompt(self._template.encode(pieces), continued_field(turns[-1]), ending)

    def answering(self, request: ChatRequest, rules: ReplyRules, prompt: ChatPrompt) -> Answering:
        style = self.style if request.tools else self.style.without_tools()
        opening = style.opening("reasoning_content")
        is_thinking = opening and prompt.ending.endswith(opening)
        begun = prompt.continued or ("reasoning_content" if is_thinking else None)
        grammar = None
        if rules.need_grammar:
            if prompt.continued == "content" and (rules.content or rules.must_call):
                message = "an assistant's message cannot be continued under a schema or a forced "
                raise ApiError(400, f"{message}tool; leave out one of the two", "messages")
            rules = rules.enforced()
            grammar = rules.grammar(style, begun, self._may_think(prompt.ending))
        reading = Reading(
            style,
            rules.offered,
            begun,
            continues=bool(prompt.continued),
            most_calls=None if rules.several else 1,
            stops=request.stops,
            enforced=bool(grammar),
        )
        marks = {
            token: spelling
            for token, spelling in special_tokens(self._tokenizer).items()
            if any(spelling in stop for stop in request.stops)
        }
        marks |= {token: marker for marker, token in style.marks.items()}
        reader = ChannelReader if style.calls is HARMONY else MarkerReader
        return Answering(partial(reader, reading), marks, grammar)

    def _check(self, request: ChatRequest) -> None:
        if not self._tokenizer.chat_template:
            message = f"{self._name} has no chat template; use /v1/completions"
            raise ApiError(400, message, "messages")
        called = any(each.tool_calls or each.role == "tool" for each in request.messages)
        if (request.tools or called) and not self.style.calls:
            raise ApiError(
                400,
                f"the chat template of {self._name} writes tool calls in no convention that this "
                "server knows; leave out tools, or serve a Granite, Qwen, Llama 3, Mistral, "
                "Gemma 4, gpt-oss, GLM or LFM2 model",
                "tools" if request.tools else "messages",
                "unsupported_parameter",
            )

    def _may_think(self, ending: str) -> bool:
        """Some vocabularies have the markers, though the model was not trained to use them."""
        thinking, source = self.style.thinking, self._template.source
        return bool(thinking and thinking.closes in source and not ending.endswith(thinking.closes))
