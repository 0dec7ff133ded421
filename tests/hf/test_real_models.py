import json
from pydoc_data.topics import topics

import pytest
import torch
import transformers

from kvstream_torch import StreamingCache, replay
from tests.helpers import output_of
from tests.hf.models import generate, logits

pytestmark = pytest.mark.hub
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.slow
def test_smollm2_recalls_an_early_fact_with_the_same_tokens_in_any_pool(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    filler = topics["types"]
    text = f"{filler[:600]}\nThe password of the lighthouse is 73914.\n{filler[600:8000]}"
    document = tokenizer(text, return_tensors="pt").input_ids
    question = tokenizer("\nThe password of the lighthouse is", return_tensors="pt").input_ids
    assert document.shape[1] > 4 * 384
    cache = StreamingCache(model, budget=384)
    model(document, past_key_values=cache, logits_to_keep=1)
    cache.save(tmp_path / "cache")
    answers, misses = [], []
    for evict, resident in (("clock", 32768), ("clock", 384), ("lrfu", 512), ("forecast", 128)):
        cache = StreamingCache.load(tmp_path / "cache", model, evict=evict, resident=resident)
        logits(model, cache, question[:, :-1])  # token by token, so that the selector must find it
        ids = torch.cat([document, question], 1)
        out = generate(model, cache, ids, attention_mask=torch.ones_like(ids))
        answers.append(out[0, ids.shape[1] :].tolist())
        misses.append(cache.stats().misses)
    assert "73914" in tokenizer.decode(answers[0])
    assert all(answer == answers[0] for answer in answers)
    assert min(misses[1:]) > misses[0]


def test_the_main_job_on_granite(tmp_path):
    (tmp_path / "document").write_text(topics["while"] + topics["for"])
    flags = ["--kv-evict", "lrfu", "--kv-budget", "256", "--kv-resident", "256", "--json"]
    flags += ["--prompt-file", tmp_path / "document", "--dump-kv-select", tmp_path / "trace.bin"]
    flags += ["--prompt", "Which statement terminates a loop early?", "--max-new-tokens", "24"]
    result = json.loads(output_of("examples/generate.py", *flags))
    assert "break" in result["text"]
    assert replay(tmp_path / "trace.bin")["policies"]["lrfu"]["misses"] == result["stats"]["misses"]


def test_the_hugging_face_example():
    out = output_of("examples/huggingface.py")
    assert "red" in out
    assert "Stats(" in out
