import sys
from functools import cache


@cache
def say_once(message: str) -> None:
    """For what a waiting user should know, but which is no fault of the program's."""
    print(f"kvstream: {message}", file=sys.stderr, flush=True)
