import pytest

from tests.programs.soak import WEIGHTS, Soak


@pytest.mark.parametrize("seed", range(3))
def test_a_short_soak(seed, tmp_path):
    assert Soak(seed, tmp_path).run(700).keys() == WEIGHTS.keys()
