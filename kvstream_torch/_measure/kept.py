"""A folder in which runs leave their prefills and dense results, for later runs to start from."""

import hashlib
import json
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from .._base.files import StrPath, atomic_write, check_writable, expanded
from .._hf.identity import ModelState, unwrapped

_VERSION = 3  # raise it when the same options come to read a prompt differently


class KeptRuns:
    """A file's name is a hash of all that made it, so a changed model or text finds nothing."""

    def __init__(self, folder: StrPath, model: Any, prompt: list[int]) -> None:
        self.folder = make_folder(folder)
        model = unwrapped(model)
        self._origin = _VERSION, ModelState(model).identity(model), str(model.dtype), prompt

    def path(self, name: str, *causes: object) -> Path:
        described = json.dumps([self._origin, causes], sort_keys=True)
        return self.folder / f"{hashlib.sha256(described.encode()).hexdigest()[:32]}.{name}"

    def remember(self, path: Path, make: Callable[[], Any]) -> Any:
        """What `make` returned for this path: tensors and plain values, in lists and dicts."""
        if not path.exists():
            made = make()
            with atomic_write(path, private=True) as file:
                torch.save(made, file)
            return made
        try:
            return torch.load(path, "cpu", weights_only=True, mmap=True)
        except (RuntimeError, pickle.UnpicklingError) as error:
            raise ValueError(f"{path} is damaged; delete it, and run again") from error


def make_folder(folder: StrPath) -> Path:
    path = expanded(folder)
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise ValueError(
            f"cannot keep runs in {folder}: {error.strerror}; name a folder that can be written"
        ) from None
    check_writable(path / "prefill")
    return path
