"""On a simulated GPU of a given size, the chosen sizes fit, and the predicted peak is close."""

import pytest
import torch

from kvstream_torch._run.generation import Generation
from kvstream_torch._run.opening import choose_job, open_engine
from tests.gpu.models import HYBRID, PLAIN, model_of
from tests.run.running import Script, run
from tests.simulated_gpu import card

pytestmark = [pytest.mark.simulated, pytest.mark.slow]
MIB, CONTEXT = 2**20, 1100
WIDE = {"hidden_size": 256, "intermediate_size": 1024, "vocab_size": 1024}
SLIDING = {"num_hidden_layers": 4, "sliding_window": 128}
SLIDING |= {"layer_types": [*["sliding_attention"] * 3, "full_attention"]}
RECURRENT = {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "linear_num_value_heads": 4}
SHAPES = {PLAIN: {}, HYBRID: RECURRENT, "gemma3_text": SLIDING}


@pytest.mark.parametrize(("family", "mib"), [(PLAIN, 20), (HYBRID, 28), ("gemma3_text", 28)])
def test_a_full_context_fits_and_the_peak_is_within_15_percent(family, mib, recwarn):
    card.size = mib * MIB
    model = model_of(family, **WIDE | SHAPES[family], max_position_embeddings=CONTEXT)
    job = choose_job(model, {"budget": 256})
    torch.cuda.reset_peak_memory_stats()
    opened = open_engine(model, job, warm_up=True)
    (answer,) = run(opened.engine, Generation([2] * (CONTEXT - 3), 3, Script([5, 6, 7])))
    peak, weights = torch.cuda.max_memory_reserved(), job.cost.weights
    opened.close()
    print(f"{family}: predicted {job.totals[0] / MIB:.2f} MiB, real {peak / MIB:.2f} MiB")
    assert answer.finish == "length" and opened.job.cost.on_device == job.cost.on_device
    assert job.sizes.context == CONTEXT and job.sizes.chunk == 512  # the size of the card binds
    assert [str(each.message) for each in recwarn if "memory" in str(each.message)] == []
    assert job.totals[0] - weights == pytest.approx(peak - weights, rel=0.15)
