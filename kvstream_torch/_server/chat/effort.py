"""How hard a model should think. Clients and templates each know only some of the levels."""

import re
from typing import Any

from ..._text.template import Template

_LEVELS = ("max", "xhigh", "high", "medium", "low", "minimal", "none")
_RARE = ("max", "xhigh", "minimal")  # gpt-oss's template would print these, untrained as they are


def effort_variables(template: Template, asked: str) -> dict[str, Any]:
    """For the nearest level that the template takes, and of two the higher."""
    levels = []
    if asked in _LEVELS:
        levels = sorted(_LEVELS, key=lambda level: abs(_LEVELS.index(level) - _LEVELS.index(asked)))
    level = next((each for each in levels if _takes(template, each)), asked)
    return {"reasoning_effort": level, "enable_thinking": asked != "none"}


def _takes(template: Template, level: str) -> bool:
    if level in _RARE and not re.search(rf"""["']{level}["']""", template.source):
        return False
    variables = {"reasoning_effort": level, "enable_thinking": level != "none"}
    try:
        template.prompt([{"role": "user", "content": "Hi"}], (), variables)
    except ValueError:
        return False
    return True
