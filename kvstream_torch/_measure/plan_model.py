"""The names that the commands import."""

from .._memory.shapes import Shapes, auto_class, outline

__all__ = ["Shapes", "auto_class", "outline"]
