"""A hybrid model in bitsandbytes' 4 bits."""

import pytest
import torch
import transformers

from kvstream_torch import StreamingCache, enable
from tests.helpers import relative_error
from tests.hf.models import EXACT, build, prompt

pytest.importorskip("bitsandbytes")


@pytest.fixture(params=[False, True], ids=["plain scales", "nested scales"])
def load(request, tmp_path):
    # bitsandbytes repacks only layers whose outputs come in 32s.
    sizes = {"hidden_size": 128, "intermediate_size": 128, "linear_num_value_heads": 32}
    build("qwen3_5_text", **sizes).bfloat16().save_pretrained(tmp_path / "model")
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype="bfloat16",
        bnb_4bit_use_double_quant=request.param,
    )
    return lambda: transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "model", quantization_config=config, device_map="cpu"
    )


def first_logits(model, ids):
    options = {"output_logits": True, "return_dict_in_generate": True}
    return model.generate(ids, max_new_tokens=2, **options).logits[0]


@pytest.mark.filterwarnings("error:.*read afresh")
def test_prompts_are_reused_and_the_weights_stay_as_they_were(load, tmp_path):
    ids = prompt(100)
    expected = first_logits(load(), ids)
    for model, reused in ((load(), [0, 99]), (load(), [99, 198])):
        with enable(model, reuse_dir=tmp_path / "prompts", **EXACT) as switch:
            for total in reused:
                assert relative_error(first_logits(model, ids), expected) < 0.2
                assert switch.stats().reused_tokens >= 0.8 * total
        assert torch.equal(first_logits(model, ids), expected)


def test_a_saved_cache_opens_with_a_fresh_copy_of_the_model(load, tmp_path):
    model, other = load(), load()
    model(prompt(50), past_key_values=(cache := StreamingCache(model)))
    cache.save(tmp_path / "cache")
    assert StreamingCache.load(tmp_path / "cache", other).get_seq_length() == 50
    other.model.layers[1].self_attn.k_proj.weight.quant_state.absmax[0] += 1
    with pytest.raises(ValueError, match="other weights"):
        StreamingCache.load(tmp_path / "cache", other)
