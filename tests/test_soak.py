import pytest

from tests.programs.soak import WEIGHTS, Soak


@pytest.mark.parametrize("seed", range(2))
def test_a_short_soak(seed, tmp_path):
    assert Soak(seed, tmp_path).run(1000).keys() == WEIGHTS.keys()
