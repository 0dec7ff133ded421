"""The options that the manual names give the results of the releases that wrote the fixtures."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

from kvstream_torch import StreamingCache
from tests.helpers import ROOT, relative_error

FIXTURES = ROOT / "tests" / "fixtures"
RELEASES = {
    1: {"prefill": "dense", "threshold": 0, "scan": "full", "budget": 4096, "tail": "drop"},
    2: {"tail": "drop"},
}
CASES = {"defaults": {}, "small": {"budget": 512, "resident": 768, "evict": "lrfu", "format": "q4"}}


def run(release, **options):
    model = transformers.AutoModelForCausalLM.from_pretrained(FIXTURES / "version1")
    ids = load_file(FIXTURES / "version1" / "results.safetensors")["ids"].long()
    calls = ids.split([4000, 1980, 20, 8, *[1] * 16], 1)
    if release == 2:  # past its default budget
        calls = (ids.flip(1), *calls)
    cache = StreamingCache(model, **options)
    logits = [model(ids, past_key_values=cache, logits_to_keep=1).logits for ids in calls]
    return torch.cat(logits, 1), [cache.stats().lookups, cache.stats().misses]


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("case", CASES)
def test_the_same_logits_and_misses(release, case):
    stored = load_file(FIXTURES / f"version{release}" / "results.safetensors")
    logits, counts = run(release, **RELEASES[release] | CASES[case])
    assert relative_error(logits, stored[f"{case}.logits"]) < 1e-4
    assert counts == stored[f"{case}.counts"].tolist()
