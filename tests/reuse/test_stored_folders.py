"""Folders in each version of the format, for the model of the version 1 fixtures."""

import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

from kvstream_torch import enable
from tests.helpers import ROOT
from tests.reuse.keeping import Keeper
from tests.reuse.test_tiers import stored

FIXTURES = ROOT / "tests" / "fixtures"
# Stored prompts serve only the options that read them, so these are not left to the defaults.
_ALL = {"selector": "sketch", "stickiness": 4, "page": 16, "prefill": "sparse", "threshold": 1e-4}
OPTIONS = {
    2: _ALL | {"format": "int8", "budget": 256},
    3: _ALL | {"format": "k8v4", "budget": 512},
    4: _ALL | {"format": "fp8", "budget": 256},
}
each_version = pytest.mark.parametrize("version", OPTIONS)


@pytest.fixture
def model():
    return transformers.AutoModelForCausalLM.from_pretrained(FIXTURES / "version1")


def copied(version, target, folder="reuse"):
    """Returns a prompt whose first 400 tokens the folder holds."""
    shutil.copytree(FIXTURES / f"version{version}" / folder, target, dirs_exist_ok=True)
    return load_file(FIXTURES / f"version{version}" / "continuations.safetensors")["reuse.ids"]


@each_version
def test_a_folder_opens_whole(model, version, tmp_path):
    ids = copied(version, tmp_path)
    before = {path.name: path.read_bytes() for path in tmp_path.rglob("*.*")}
    found = Keeper(model, tmp_path, **OPTIONS[version]).find(ids)
    assert found.length == 400
    assert {path.name: path.read_bytes() for path in stored(tmp_path)} == before
    (segment,), (own,) = stored(tmp_path, "*.pages"), stored(tmp_path, "*.prompt")
    for index, snapshot in found.snapshots.items():
        for part, name in enumerate(("pages", "headers")):
            files = [load_file(path)[f"layers.{index}.stream.{name}.0"] for path in (segment, own)]
            assert torch.equal(torch.cat([p[part] for p in snapshot.pieces()]), torch.cat(files))
    state = load_file(own.with_suffix(".state"))
    assert torch.equal(found.checkpoint[0]["keys"], state["layers.0.keys"])


@each_version
def test_generate_resumes_from_a_folder_and_clear_empties_it(model, version, tmp_path):
    ids = copied(version, tmp_path)
    with enable(model, reuse_dir=tmp_path, **OPTIONS[version]) as switch:
        model.generate(ids, max_new_tokens=1)
        assert switch.stats().reused_tokens == 400
        switch.clear()
    assert not list(tmp_path.rglob("*.*"))


@each_version
def test_other_options_do_not_find_a_folder(model, version, tmp_path):
    ids = copied(version, tmp_path)
    assert Keeper(model, tmp_path, **OPTIONS[version] | {"budget": 1024}).find(ids).length == 0


def test_prompts_from_before_tenants_serve_the_nameless_and_the_heir(model, tmp_path):
    ids, keeper = copied(3, tmp_path), Keeper(model, tmp_path, ram=0, **OPTIONS[3])
    keeper.library.heir = "alice"
    assert [keeper.find(ids, tenant).length for tenant in ("", "alice", "bob")] == [400, 400, 0]


def test_a_tenants_prompt_serves_that_tenant_alone(model, tmp_path):
    ids, keeper = copied(4, tmp_path, "tenant"), Keeper(model, tmp_path, ram=0, **OPTIONS[4])
    assert [keeper.find(ids, tenant).length for tenant in ("", "alice", "bob")] == [0, 400, 0]
