"""On a simulated GPU of a given size, the chosen sizes fit, and the predicted peak is close."""

import pytest
import torch

from kvstream_torch._run.generation import Generation
from kvstream_torch._run.opening import choose_job, open_engine
from tests.gpu.models import HYBRID, PLAIN, model_of
from tests.run.running import Script, run
from tests.simulated_gpu import card

pytestmark = pytest.mark.simulated
MIB = 2**20
WIDE = {"hidden_size": 256, "intermediate_size": 1024, "vocab_size": 4096}
SLIDING = {"num_hidden_layers": 4, "sliding_window": 128}
SLIDING |= {"layer_types": [*["sliding_attention"] * 3, "full_attention"]}
RECURRENT = {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "linear_num_value_heads": 4}
SHAPES = {PLAIN: {}, HYBRID: RECURRENT, "gemma3_text": SLIDING}


@pytest.mark.parametrize(
    ("family", "mib"),
    [(PLAIN, 26), (HYBRID, 32), ("gemma3_text", 36)],
)
def test_full_contexts_fit_and_the_peak_is_within_15_percent(family, mib, recwarn):
    card.size = mib * MIB
    model = model_of(family, **WIDE | SHAPES[family], max_position_embeddings=1100)
    job = choose_job(model, {"budget": 256})
    torch.cuda.reset_peak_memory_stats()
    opened = open_engine(model, job, warm_up=True)
    sizes = opened.job.sizes
    prompts = [[2 + row] * (sizes.context - 3) for row in range(min(sizes.capacity // 1100, 2))]
    answers = run(opened.engine, *(Generation(each, 3, Script([5, 6, 7])) for each in prompts))
    peak = torch.cuda.max_memory_reserved()
    opened.close()
    print("RESULT", family, job.summary, job.cost, opened.job.overrun, job.totals[0], peak, torch.cuda.max_memory_allocated(), job.totals[0] / peak)
    assert [each.finish for each in answers] == ["length"] * len(prompts)
    assert sizes.context == 1100
    assert not [each for each in recwarn if "memory" in str(each.message)]
    assert job.totals[0] == pytest.approx(peak, rel=0.15)
