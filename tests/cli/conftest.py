import pytest

from tests.hf.models import build
from tests.hf.tokenizer import byte_tokenizer


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A tiny model that reads bytes, with a context of 4096."""
    path = tmp_path_factory.mktemp("model")
    build("llama", vocab_size=257, initializer_range=0.25).save_pretrained(path)
    byte_tokenizer().save_pretrained(path)
    return path


@pytest.fixture
def document(tmp_path):
    path = tmp_path / "document.txt"
    lines = (f"Line {number} of the café's [bold]menu[/bold].\n" for number in range(40))
    path.write_text("".join(lines), encoding="utf-8")
    return path
