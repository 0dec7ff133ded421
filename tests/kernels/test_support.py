import pytest

from kvstream_torch import KVStream
from kvstream_torch.kernels import layout, policy
from tests.helpers import BACKENDS, random_qkv


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("option", "table", "entry"),
    [
        ("evict", policy.POLICIES, 99),
        ("format", layout.FORMATS, (layout.INT8, 99)),
        ("selector", layout.SELECTORS, 99),
    ],
)
def test_what_a_backend_lacks_is_refused(backend, option, table, entry, monkeypatch):
    monkeypatch.setitem(table, "new", entry)
    monkeypatch.setitem(layout._BITS, 99, 8)
    with pytest.raises(ValueError, match=f"no kernels for this value of {option}"):
        KVStream(2, 32, backend=backend, **{option: "new"})(*random_qkv(1, backend=backend))
