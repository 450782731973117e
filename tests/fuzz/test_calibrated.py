import pytest

from tests.fuzz.calibrated import faults


@pytest.mark.parametrize("seed", range(6))
def test_random_networks_stay_near_eager(seed):
    assert list(faults(seed)) == []
