import math

import pytest
import torch

from kvstream_torch._run.linears import MOST_ROWS, speed_up_linears
from kvstream_torch.kernels.cpu.linear import linear
from kvstream_torch.kernels.cpu.simd import has_feature


@pytest.mark.parametrize("outputs", [1, 2, 7, 101])
def test_a_rows_result_depends_on_neither_the_other_rows_nor_the_weights_type(outputs):
    weight, x = torch.randn(outputs, 48).bfloat16(), torch.randn(9, 48)
    x[4] = math.nan
    alone = torch.stack([linear(row, weight) for row in x])
    torch.testing.assert_close(alone, x @ weight.float().T, equal_nan=True, atol=1e-4, rtol=0)
    for rows in range(10):
        for stored in (weight, weight.float()):
            found = linear(x[:rows], stored)
            torch.testing.assert_close(found, alone[:rows], equal_nan=True, atol=0, rtol=0)


@pytest.mark.skipif(not has_feature("avx2"), reason="other processors keep torch's product")
@pytest.mark.parametrize("spare_ram", [0, 2**20])
@torch.no_grad()
def test_a_model_computes_what_it_did(spare_ram, capsys):
    exact = torch.nn.Linear(32, 48).bfloat16().float()
    model = torch.nn.Sequential(exact, torch.nn.Linear(48, 5, bias=False), torch.nn.Linear(5, 3))
    inputs = [
        torch.randn(32, rows, 1).permute(1, 2, 0) for rows in (1, 6, MOST_ROWS[torch.float32] + 1)
    ]
    expected = list(map(model, inputs))
    speed_up_linears(model, spare_ram)
    torch.testing.assert_close(list(map(model, inputs)), expected)
    stored = [layer.forward.args[1].dtype for layer in model[:2]]
    assert stored == [torch.bfloat16 if spare_ram else torch.float32, torch.float32]
    assert ("no RAM is left" in capsys.readouterr().err) == (not spare_ram)
    with pytest.raises(RuntimeError, match="shapes"):
        model(torch.zeros(1, 16))


@pytest.mark.skipif(not has_feature("avx2"), reason="other processors keep torch's product")
def test_a_bfloat16_layer_rounds_once_and_needs_no_copy():
    layer, x = torch.nn.Linear(64, 48).bfloat16(), torch.randn(3, 64).bfloat16()
    exact = x.double() @ layer.weight.double().T + layer.bias.double()
    speed_up_linears(layer, spare_ram=0)
    assert layer.forward.args[1].data_ptr() == layer.weight.data_ptr()
    torch.testing.assert_close(layer(x), exact.bfloat16(), atol=0, rtol=2**-7)
