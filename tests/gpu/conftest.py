from weakref import WeakValueDictionary

import pytest

from kvstream_torch._stream import arena
from tests.gpu.models import model_of
from tests.hf.tokenizer import byte_tokenizer


@pytest.fixture(autouse=True)
def own_arenas(monkeypatch):
    """FastAPI's caches keep an earlier test's server alive, and so the RAM that it pinned."""
    monkeypatch.setattr(arena, "_arenas", WeakValueDictionary())


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """`folders(family)` holds that tiny model and a tokenizer of bytes."""

    def folder_of(family="llama"):
        if not (path := tmp_path_factory.getbasetemp() / f"simulated-{family}").exists():
            for part in (model_of(family, "cpu"), byte_tokenizer()):
                part.save_pretrained(path)
        return path

    return folder_of
