import pytest
import torch

from kvstream_torch._hf import delta_rule
from tests.hf.models import tiny
from tests.run.running import Scripted, engine_for, ids, run

modeling = pytest.importorskip("transformers.models.qwen3_5.modeling_qwen3_5")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_step_in_place_is_transformers_own(dtype):
    qkv = *torch.randn(2, 3, 1, 2, 16, dtype=dtype), torch.randn(3, 1, 4, 8, dtype=dtype)
    own, state = getattr(modeling, delta_rule.STEP), torch.randn(3, 4, 16, 8)
    given = {"g": -torch.rand(3, 1, 4), "beta": torch.rand(3, 1, 4), "initial_state": state}
    given |= {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
    expected = delta_rule.step_in_place(own, *qkv, **given)
    assert not expected[1].allclose(state)
    delta_rule.overwritable(state)
    out, after = delta_rule.step_in_place(own, *qkv, **given)
    assert after is state
    torch.testing.assert_close((out, after), expected)


def test_the_engines_steps_take_it(monkeypatch):
    engine = engine_for(model := tiny("qwen3_5_text"), drafts=False, budget=None, format="fp16")
    step, in_place = getattr(modeling, delta_rule.STEP), []

    def watched(*qkv, **given):
        out, state = step(*qkv, **given)
        in_place.append(state is given["initial_state"])
        return out, state

    with monkeypatch.context() as patch:
        patch.setattr(modeling, delta_rule.STEP, watched)
        generations = run(engine, Scripted(ids(20)), Scripted(ids(9)))
    assert in_place and all(in_place)
    for each in generations:
        each.check(model)
