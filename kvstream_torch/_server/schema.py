"""Looking into a JSON schema, for the families whose tool arguments are not written as JSON."""

import json
from functools import cached_property
from typing import Any, NamedTuple

_REMARKS = {  # keywords that allow or forbid nothing
    "$comment",
    "$defs",
    "$id",
    "$schema",
    "default",
    "definitions",
    "deprecated",
    "description",
    "examples",
    "readOnly",
    "title",
    "writeOnly",
}


class Member(NamedTuple):
    key: str
    schema: Any
    required: bool


class Schema:
    """A strict one is enforced whole or refused. Of another, what can be enforced is."""

    def __init__(self, root: dict[str, Any], strict: bool = False) -> None:
        self.root, self.strict = root, strict

    def branches(self, part: Any) -> list[dict[str, Any]]:
        """The alternatives that `part` allows, without references and remarks."""
        found, pending, seen = [], [part], {}
        while pending:
            if (part := pending.pop()) is False or id(part) in seen:
                continue
            seen[id(part)] = part  # also keeps its id from being used again
            rules = part.items() if isinstance(part, dict) else ()
            part = {key: value for key, value in rules if key not in _REMARKS}
            if part.keys() == {"$ref"} and (target := self._resolve(part["$ref"])) is not None:
                pending.append(target)
            elif part.keys() == {"anyOf"} and isinstance(part["anyOf"], list):
                pending += reversed(part["anyOf"])
            elif isinstance(part.get("type"), list) and not part.keys() & {"enum", "const"}:
                pending += [part | {"type": kind} for kind in reversed(part["type"])]
            else:
                found.append(part)
        return found

    def standalone(self, part: Any) -> dict[str, Any]:
        """`part` as a schema of its own, whose references still lead where they did."""
        if part is self.root or '"$ref"' not in json.dumps(part):
            return dict(part)
        return _rerooted(part) | {"$defs": {"root": self._inner_root}}

    @cached_property
    def _inner_root(self) -> dict[str, Any]:
        return {key: value for key, value in _rerooted(self.root).items() if key != "$id"}

    def _resolve(self, reference: Any) -> Any:
        if not isinstance(reference, str) or not f"{reference}/".startswith("#/"):
            return None
        target: Any = self.root
        for step in reference.split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            target = target.get(key) if isinstance(target, dict) else None
        return target


def members(branch: dict[str, Any]) -> list[Member] | None:
    """None unless it is an object that only lists its members."""
    properties, required = branch.get("properties", {}), branch.get("required", [])
    if (
        branch.get("type") != "object"
        or branch.keys() - {"type", "properties", "required", "additionalProperties"}
        or not (isinstance(properties, dict) and isinstance(required, list))
    ):
        return None
    needed = dict.fromkeys(map(str, required), branch.get("additionalProperties", True))
    schemas = properties | {key: other for key, other in needed.items() if key not in properties}
    return [Member(key, schema, key in needed) for key, schema in schemas.items()]


def is_any_string(branch: dict[str, Any]) -> bool:
    return branch == {"type": "string"}


def listed_strings(branch: dict[str, Any]) -> list[str]:
    """The values of an enum or a const that has only strings."""
    if branch.keys() - {"type"} not in ({"enum"}, {"const"}):
        return []
    values = branch["enum"] if "enum" in branch else [branch["const"]]
    return values if isinstance(values, list) and all(type(v) is str for v in values) else []


def _rerooted(part: dict[str, Any]) -> dict[str, Any]:
    return dict(json.loads(json.dumps(part).replace('"$ref": "#', '"$ref": "#/$defs/root')))
