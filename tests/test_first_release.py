"""The options that the manual names give the results of commit 2da71e4, which wrote the fixture."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

from kvstream_torch import StreamingCache
from tests.helpers import ROOT, relative_error

FOLDER = ROOT / "tests" / "fixtures" / "version1"
FIRST_RELEASE = {"prefill": "dense", "threshold": 0, "scan": "full", "budget": 4096}
CASES = {"defaults": {}, "small": {"budget": 512, "resident": 768, "evict": "lrfu", "format": "q4"}}


@pytest.mark.parametrize("case", CASES)
def test_the_same_logits_and_misses(case):
    model = transformers.AutoModelForCausalLM.from_pretrained(FOLDER)
    stored = load_file(FOLDER / "results.safetensors")
    cache = StreamingCache(model, **FIRST_RELEASE | CASES[case])
    calls = stored["ids"].long().split([4000, 1980, 20, 8, *[1] * 16], 1)
    logits = [model(ids, past_key_values=cache, logits_to_keep=1).logits for ids in calls]
    assert relative_error(torch.cat(logits, 1), stored[f"{case}.logits"]) < 1e-4
    assert [cache.stats().lookups, cache.stats().misses] == stored[f"{case}.counts"].tolist()
