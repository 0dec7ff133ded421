from ..reference.locate import locate

__all__ = ["locate"]
