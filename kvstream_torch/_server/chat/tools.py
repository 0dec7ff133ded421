"""Describing tools to a chat template, so that the model sees all of their parameters.

Some templates print a schema whole. Others write it in a notation of their own, which has no
references and few unions.
"""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from ..._text.template import Template
from ..protocol import Tool
from ..schema import DEFINITIONS, Branch, Schema, properties, required, with_parts

_MAX_PARTS = 2**16  # of one request's schemas, with their references written out
_FIELD = "a_field_with_a_long_name_that_a_template_may_leave_out"
_INNER = {"type": "object", "properties": {_FIELD: {"type": "string", "description": "Any."}}}


class Describer:
    def __init__(self, template: Template) -> None:
        behind = {"anyOf": [{"$ref": "#/$defs/inner"}, {"type": "null"}]}
        self._shows_all = _shows(template, behind)
        self._shows_items = _shows(template, {"type": "array", "items": _INNER})

    def described(self, tools: Sequence[Tool]) -> list[dict[str, Any]]:
        """Several templates fail on a tool that lacks a description or parameters."""
        described, budget = [], iter(range(_MAX_PARTS))
        for function in (tool.function for tool in tools):
            parameters = function.parameters or {"type": "object", "properties": {}}
            if not self._shows_all:
                parameters = self._spelled_out(_Inliner(Schema(parameters), budget).parameters())
            described.append(_tool(function.name, function.description or "", parameters))
        return described

    def _spelled_out(self, parameters: dict[str, Any]) -> dict[str, Any]:
        listed = properties(parameters).items()
        return parameters | {"properties": {key: self._parameter(part) for key, part in listed}}

    def _parameter(self, part: Any) -> dict[str, Any]:
        """What the template would not show of it goes in its description."""
        shown = dict(part) if isinstance(part, dict) else {}
        description = shown.pop("description", None) or ""
        if self._is_hidden(part):
            description = f"{description} JSON schema: {json.dumps(shown, ensure_ascii=False)}"
        if "enum" in shown and not isinstance(shown.get("default", ""), str):
            shown["default"] = json.dumps(shown["default"])  # gpt-oss's template adds it to a text
        return shown | ({"description": str(description).lstrip()} if description else {})

    def _is_hidden(self, part: Any) -> bool:
        if not isinstance(part, dict):
            return False
        holders = ["additionalProperties"] + ["items"] * (not self._shows_items)
        held = [part[keyword] for keyword in holders if isinstance(part.get(keyword), dict)]
        inner: list[Any] = []
        with_parts(part, inner.append)
        return bool(
            part.keys() & {"anyOf", "oneOf", "allOf", "const", "prefixItems"}
            or ("enum" in part and part.get("type") != "string")
            or any(map(properties, held))
            or any(map(self._is_hidden, inner))
        )


class _Inliner:
    """Writes a schema without references, and without a union wherever one branch will do."""

    def __init__(self, schema: Schema, budget: Iterator[int]) -> None:
        self._schema, self._budget = schema, budget
        self._open: set[int] = set()  # the branches being written, which a recursion meets again

    def parameters(self) -> dict[str, Any]:
        """Where the parameters are a union of objects, they have the members of all."""
        branches = self._schema.branches(self._schema.root)
        if len(branches) == 1:
            return {"type": "object"} | self._inlined(self._schema.root)
        options: dict[str, dict[str, Any]] = {}  # each member's different schemas
        for branch in branches:
            for key, part in properties(branch).items():
                options.setdefault(key, {})[json.dumps(part)] = part
        merged = {}
        for key, parts in options.items():
            first, *others = parts.values()
            merged[key] = self._inlined({"anyOf": [first, *others]} if others else first)
        needed = [key for key in merged if all(key in required(each) for each in branches)]
        return {"type": "object", "properties": merged, "required": needed}

    def _inlined(self, part: Any) -> Any:
        if next(self._budget, None) is None:
            raise ValueError(
                f"with their references written out the tools have over {_MAX_PARTS:,} parts; "
                "send fewer or smaller ones"
            )
        if not isinstance(part, dict):
            return part
        if not part.keys() & {"$ref", "allOf", "anyOf", "oneOf"}:
            return with_parts(
                {k: v for k, v in part.items() if k not in DEFINITIONS}, self._inlined
            )
        target = self._schema.resolve(part.get("$ref"))
        said = (target if isinstance(target, dict) else {}) | part
        remarks = {
            key: said[key] for key in ("description", "default") if said.get(key) is not None
        }
        branches = self._schema.branches(part)
        values = [each for each in branches if each != {"type": "null"}] or branches
        remarks |= {"nullable": True} if len(values) < len(branches) else {}
        written = list(map(self._branch, values))
        return (written[0] if len(written) == 1 else {"anyOf": written}) | remarks

    def _branch(self, branch: Branch) -> Any:
        if id(branch) in self._open:
            return {
                "type": branch.get("type", "object"),
                "description": "Of the same form, nested.",
            }
        self._open.add(id(branch))
        written = with_parts(branch, self._inlined)
        self._open.remove(id(branch))
        return written


def _tool(name: str, description: str, parameters: dict[str, Any]) -> dict[str, Any]:
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def _shows(template: Template, part: dict[str, Any]) -> bool:
    """Whether the model sees the field within a parameter of this form."""
    parameters = {"type": "object", "properties": {"outer": part | {"description": "Any."}}}
    if "$ref" in json.dumps(part):
        parameters["$defs"] = {"inner": _INNER}
    try:
        tools = [_tool("sample_tool", "A tool.", parameters)]
        return _FIELD in template.text([{"role": "user", "content": "Hi"}], tools)
    except ValueError:
        return False
