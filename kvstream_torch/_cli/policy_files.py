"""The classes that `replay --policy FILE.py:NAME` names."""

import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from .._traces.custom import Factory


@contextmanager
def loaded_policies(given: Sequence[str]) -> Iterator[dict[str, Factory]]:
    """While the block runs, an error in one of the files is reported with its line."""
    places: dict[str, Path] = {}
    for text in given:
        name, path = _parse(text)
        if places.setdefault(name, path) != path:
            raise ValueError(f"two policies are named {name}; rename one")
    files = {str(path) for path in places.values()}
    try:
        modules = {path: _run(path) for path in dict.fromkeys(places.values())}
        yield {name: _find(modules[path], name) for name, path in places.items()}
    except Exception as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename in files]
        if not frames:
            raise
        place = f"{frames[-1].filename}, line {frames[-1].lineno}"
        raise ValueError(f"{place}: {type(error).__name__}: {error}") from error


def _parse(text: str) -> tuple[str, Path]:
    file, _, name = (part.strip() for part in text.rpartition(":"))
    if not file or not name.isidentifier():
        raise ValueError(
            f"--policy takes a file and a class in it, such as fifo.py:Fifo, not {text!r}; the "
            "built-in policies always run"
        )
    if not (path := Path(file).expanduser()).is_file():
        raise ValueError(f"there is no file at {path}, which --policy names")
    return name, path.resolve()


def _run(path: Path) -> ModuleType:
    """As Python runs a script, with its folder on the path, but not as `__main__`."""
    try:
        code = compile(path.read_bytes(), str(path), "exec")
    except (SyntaxError, ValueError) as error:
        raise ValueError(f"{path} is not valid Python in UTF-8: {error}") from None
    module = ModuleType(f"kvstream_policy_{path.stem}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses look for it there
    sys.path.append(str(path.parent))
    exec(code, vars(module))
    return module


def _find(module: ModuleType, name: str) -> Factory:
    if name not in vars(module):
        classes = [key for key, value in vars(module).items() if hasattr(value, "evict")]
        raise ValueError(
            f"{module.__file__} defines no {name}; its policies are: {', '.join(classes) or 'none'}"
        )
    factory: Factory = vars(module)[name]
    return factory
