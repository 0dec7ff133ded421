"""One tenant's prompts tell another nothing."""

from unittest.mock import patch

import pytest

from kvstream_torch._reuse import index
from tests.hf.models import build, prompt
from tests.reuse.keeping import Keeper
from tests.reuse.test_tiers import stored


@pytest.mark.parametrize("tier", ["ram", "disk"])
def test_another_tenants_tokens_are_not_even_compared(tmp_path, tier):
    model, ids = build("llama"), prompt(400)
    keeper = Keeper(model) if tier == "ram" else Keeper(model, tmp_path, ram=0)
    keeper.keep(ids, "alice")
    keeper.settle()
    with patch.object(index, "common_length", None):
        for tenant in ("", "bob"):
            found = keeper.find(ids, tenant)
            assert (found.length, found.shared) == (0, 0)
    assert keeper.find(ids, "alice").length == 400


def test_tenants_share_no_file_and_none_is_named(tmp_path):
    keeper, ids, counts = Keeper(build("llama"), tmp_path), prompt(400), []
    for tenant in ("alice", ""):
        keeper.keep(ids, tenant)
        keeper.settle()
        counts.append(len(stored(tmp_path)))
    assert counts == [2, 4]
    assert not any(b"alice" in path.read_bytes() for path in stored(tmp_path))
    restarted = Keeper(keeper.model, tmp_path)
    restarted.library.heir = "bob"
    assert [restarted.find(ids, tenant).length for tenant in ("alice", "", "bob")] == [400, 400, 0]
