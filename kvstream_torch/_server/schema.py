"""Looking into a JSON schema: the alternatives that it allows, and what its references lead to."""

from collections.abc import Callable
from typing import Any, NamedTuple
from urllib.parse import unquote

Branch = dict[str, Any]  # a schema with no reference, union or remark at its top

MAX_MEMBERS = 1024  # of one object; a mask's time grows with the square of the optional ones
MAX_ALTERNATIVES = 1024  # in one union

DEFINITIONS = {"$defs", "definitions"}
_REMARKS = DEFINITIONS | {"$comment", "$id", "$schema", "default", "deprecated", "description"}
_REMARKS |= {"discriminator", "examples", "readOnly", "title", "writeOnly"}
_COMBINING = {"$ref", "allOf", "anyOf", "oneOf"}
_NAMED_PARTS = DEFINITIONS | {"properties", "patternProperties", "dependentSchemas"}
_OTHER_PARTS = {"allOf", "anyOf", "oneOf", "not", "if", "then", "else", "items", "prefixItems"}
_OTHER_PARTS |= {"contains", "additionalItems", "additionalProperties", "propertyNames"}


class Member(NamedTuple):
    key: str
    schema: Any
    required: bool


class Schema:
    """A strict one is enforced whole or refused. Of another, what can be enforced is.
    `enforced` says that a grammar holds the model to it."""

    def __init__(self, root: dict[str, Any], strict: bool = False, enforced: bool = False) -> None:
        self.root, self.strict, self.enforced = root, strict, enforced
        self._known: dict[int, tuple[Any, list[Branch]]] = {}  # holding a part keeps its id

    def branches(self, part: Any) -> list[Branch]:
        """The alternatives that `part` allows. With too many, it is its own single branch."""
        if not isinstance(part, dict):
            return [] if part is False else [{}]
        if id(part) not in self._known:
            self._known[id(part)] = part, []  # what a part that includes itself adds
            self._known[id(part)] = part, self._branches(part)
        return self._known[id(part)][1]

    def standalone(self, part: dict[str, Any]) -> dict[str, Any]:
        """`part` as a schema of its own, with only the definitions that it leads to."""
        names: dict[str, str] = {}
        targets: list[Any] = []

        def renamed(inner: dict[str, Any]) -> dict[str, Any]:
            if (target := self.resolve(reference := inner.get("$ref", ""))) is None:
                return inner
            if reference not in names:
                names[reference] = f"#/$defs/{len(targets)}"
                targets.append(target)
            return inner | {"$ref": names[reference]}

        def alone(inner: Any) -> Any:
            if not isinstance(inner, dict):
                return inner
            return renamed(with_parts(without_remarks(inner), alone))

        if part is self.root:
            return part
        whole = alone(part)
        definitions = {str(i): alone(target) for i, target in enumerate(targets)}  # they grow
        return dict(whole, **{"$defs": definitions} if definitions else {})

    def resolve(self, reference: Any) -> Any:
        """None for a reference that leads nowhere, or out of this schema."""
        if not isinstance(reference, str) or not f"{reference}/".startswith("#/"):
            return None
        target: Any = self.root
        for step in unquote(reference).split("/")[1:]:
            if isinstance(target, list) and step.isdecimal() and int(step) < len(target):
                target = target[int(step)]
            elif isinstance(target, dict):
                target = target.get(step.replace("~1", "/").replace("~0", "~"))
            else:
                return None
        return target

    def _branches(self, part: dict[str, Any]) -> list[Branch]:
        part = without_remarks(part)
        own = {key: value for key, value in part.items() if key not in _COMBINING}
        if own.pop("nullable", None) is True and isinstance(own.get("type"), str):
            own["type"] = [own["type"], "null"]
        unions = [part[key] for key in ("anyOf", "oneOf") if key in part]
        if "$ref" in part:
            unions.append([self.resolve(part["$ref"])])
        if isinstance(needed := part.get("allOf", []), list):
            unions += [[each] for each in needed]
        found = [own]
        if isinstance(own.get("type"), list) and not own.keys() & {"enum", "const"}:
            found = [own | {"type": kind} for kind in own["type"]]
        for union in unions:
            if not isinstance(union, list) or None in union:
                return [part]
            options = {id(branch): branch for each in union for branch in self.branches(each)}
            if len(found) * len(options) > MAX_ALTERNATIVES:
                return [part]
            pairs = (_both(first, second) for first in found for second in options.values())
            found = [both for both in pairs if both is not None]
        return found


def without_remarks(part: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in part.items() if key not in _REMARKS}


def with_parts(part: dict[str, Any], change: Callable[[Any], Any]) -> dict[str, Any]:
    """A copy in which `change` has replaced each schema directly within `part`."""

    def changed(keyword: str, value: Any) -> Any:
        if keyword in _NAMED_PARTS and isinstance(value, dict):
            return {name: change(each) for name, each in value.items()}
        if keyword not in _OTHER_PARTS:
            return value
        return list(map(change, value)) if isinstance(value, list) else change(value)

    return {keyword: changed(keyword, value) for keyword, value in part.items()}


def check_size(part: Any) -> None:
    """Refuses what is too wide to enforce quickly."""
    if not isinstance(part, dict):
        return
    limits = {"properties": MAX_MEMBERS, "required": MAX_MEMBERS}
    for keyword, most in (limits | dict.fromkeys(("anyOf", "oneOf"), MAX_ALTERNATIVES)).items():
        if isinstance(listed := part.get(keyword), dict | list) and len(listed) > most:
            raise ValueError(
                f"a schema has {len(listed):,} entries under {keyword}, and at most {most:,} can "
                "be enforced; split it into nested parts"
            )
    with_parts(part, check_size)


def properties(branch: Branch) -> dict[str, Any]:
    listed = branch.get("properties")
    return listed if isinstance(listed, dict) else {}


def required(branch: Branch) -> list[str]:
    listed = branch.get("required")
    return list(map(str, listed)) if isinstance(listed, list) else []


def member_schema(branch: Branch, key: str) -> Any:
    return properties(branch).get(key, branch.get("additionalProperties", True))


def members(branch: Branch) -> list[Member] | None:
    """None unless it is an object that only lists its members."""
    simple = {"type", "properties", "required", "additionalProperties"}
    if branch.get("type") != "object" or branch.keys() - simple:
        return None
    needed = dict.fromkeys(required(branch))
    listed = (
        Member(key, member_schema(branch, key), key in needed)
        for key in properties(branch) | needed
    )
    return [member for member in listed if member.schema is not False]


def is_any_string(branch: Branch) -> bool:
    return branch == {"type": "string"}


def listed_values(branch: Branch) -> list[Any] | None:
    """Those of its enum or const."""
    values = [branch["const"]] if "const" in branch else branch.get("enum")
    return values if isinstance(values, list) else None


def listed_strings(branch: Branch) -> list[str]:
    """The values of a branch that only lists strings."""
    values = listed_values(branch) or []
    only_lists = len(branch.keys() - {"type"}) == 1
    return values if only_lists and all(type(value) is str for value in values) else []


def _both(first: Branch, second: Branch) -> Branch | None:
    """What satisfies two branches. None where their types exclude each other."""
    if not first or not second:
        return first or second
    both = first | second
    clashes = {key for key in first.keys() & second.keys() if first[key] != second[key]}
    if "type" in clashes and isinstance(first["type"], str) and isinstance(second["type"], str):
        if {first["type"], second["type"]} != {"integer", "number"}:
            return None
        both["type"] = "integer"
        clashes.remove("type")
    if clashes - {"properties", "required"} or "patternProperties" in both:
        return {"allOf": [first, second]}
    if "required" in clashes:
        both["required"] = list(dict.fromkeys(required(first) + required(second)))
    if "properties" in both:
        keys = properties(first) | properties(second)
        both["properties"] = {key: _all_of(key, first, second) for key in keys}
    return both


def _all_of(key: str, *branches: Branch) -> Any:
    parts = [part for branch in branches if (part := member_schema(branch, key)) is not True]
    if any(part is False for part in parts):
        return False
    return parts[0] if len(parts) == 1 else {"allOf": parts}
