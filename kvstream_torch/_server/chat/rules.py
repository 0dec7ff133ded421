"""What a request allows an answer to be, and the grammar that keeps it so."""

from typing import NamedTuple

from ..errors import ApiError
from ..grammar import SPACE, Lark, enforceable
from ..protocol import ChatRequest, ResponseFormat, Tool
from ..schema import Schema
from .calls import HARMONY, Tools
from .style import Style

_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}


class ReplyRules(NamedTuple):
    content: Schema | None  # None is any text
    offered: Tools  # the tools in the prompt
    allowed: Tools  # those that may be called
    must_call: bool = False
    several: bool = True

    @classmethod
    def of(cls, request: ChatRequest) -> "ReplyRules":
        offered = {tool.function.name: _parameters(tool) for tool in request.tools or ()}
        if len(offered) < len(request.tools or ()):
            raise ApiError(400, "two tools have one name; rename one", "tools")
        choice, several = request.tool_choice or "auto", request.parallel_tool_calls is not False
        if isinstance(choice, str):
            names, must_call = [] if choice == "none" else list(offered), choice == "required"
        elif isinstance(choice, Tool):
            names, must_call, several = [choice.function.name], True, False
        else:
            names = [tool.function.name for tool in choice.allowed_tools.tools]
            must_call = choice.allowed_tools.mode == "required"
        if (must_call and not names) or set(names) - offered.keys():
            raise ApiError(400, "tool_choice asks for a tool that is not in tools", "tool_choice")
        allowed = {name: offered[name] for name in names}
        return cls(content_schema(request.response_format), offered, allowed, must_call, several)

    @property
    def need_grammar(self) -> bool:
        strict = any(schema.strict for schema in self.allowed.values())
        return bool(self.content or self.must_call or strict or self.allowed != self.offered)

    def enforced(self) -> "ReplyRules":
        """With the schemas as a grammar can hold the model to them."""
        allowed = {}
        for name, schema in self.allowed.items():
            try:
                allowed[name] = enforceable(schema)
            except ValueError as error:
                raise ValueError(f"in the tool {name}, {error}") from None
        content = self.content and enforceable(self.content)
        return self._replace(content=content, offered={**self.offered, **allowed}, allowed=allowed)

    def grammar(self, style: Style, begun: str | None, may_think: bool) -> str:
        """`begun` is the field that the prompt has opened."""
        lark = Lark(style.marks)
        if style.calls is HARMONY:
            return lark.grammar(self._in_channels(lark, begun))
        start = ""
        if (thinking := style.thinking) and begun == "reasoning_content":
            start = f"{lark.until(thinking.closes)} {SPACE}"
        elif thinking and may_think and not begun:
            opens = lark.marked(thinking.opens + thinking.label)
            start = rf'("\n"? {opens} {lark.until(thinking.closes)} {SPACE})?'
        return lark.grammar(f"{start} {self._after_thinking(lark, style)}")

    def _after_thinking(self, lark: Lark, style: Style) -> str:
        calls, options = style.calls, []
        if calls and self.allowed:
            only_calls = self.must_call or self.content or not calls.opens
            opens = lark.marked(calls.opens) if only_calls else lark.until(calls.opens)
            options.append(f"{opens} {calls.calls(lark, self.allowed, self.several)}")
        if self.must_call:
            pass
        elif self.content:
            options.append(f'" "? {lark.json(self.content)}')
        elif calls and not calls.opens:
            options.append(r"/\s*[^{\s](?s:.*)/")
        else:
            options.append(lark.text(without=calls.opens if calls else ""))
        return lark.either(options)

    def _in_channels(self, lark: Lark, begun: str | None) -> str:
        content = lark.json(self.content) if self.content else lark.text()
        if begun == "content":
            return content
        options = []
        if self.allowed:
            bodies = (HARMONY.body(lark, name, schema) for name, schema in self.allowed.items())
            options.append(f"{lark.marked('<|channel|>commentary to=')} {lark.either(bodies)}")
        if not self.must_call:
            options.append(f"{lark.marked('<|channel|>final<|message|>')} {content}")
        thought = f"{lark.until('<|end|>')} {lark.marked('<|start|>assistant')}"
        if not begun:
            thought = f"({lark.marked('<|channel|>analysis<|message|>')} {thought})?"
        return f"{thought} {lark.either(options)}"


def content_schema(wanted: ResponseFormat | None) -> Schema | None:
    if not wanted or wanted.type == "text":
        return None
    if wanted.type == "json_object":
        return Schema({"type": "object"})
    if not (given := wanted.json_schema) or given.definition is None:
        param = "response_format.json_schema.schema"
        raise ApiError(400, f"{param} is missing", param)
    return Schema(given.definition, bool(given.strict))


def _parameters(tool: Tool) -> Schema:
    root = tool.function.parameters or _NO_PARAMETERS
    kind = {} if root.keys() & {"$ref", "anyOf"} else {"type": "object"}
    return Schema(root | kind, bool(tool.function.strict))
