import pytest

from tests.programs.packed_soak import PackedSoak
from tests.programs.soak import WEIGHTS, Soak


@pytest.mark.parametrize("seed", range(3))
def test_a_short_soak(seed, tmp_path):
    assert Soak(seed, tmp_path).run(700).keys() == WEIGHTS.keys()


@pytest.mark.parametrize("seed", range(3))
def test_a_short_soak_of_rows_that_come_and_go(seed):
    soak = PackedSoak(seed)
    soak.run(250)
    assert soak.cache.stats().misses
