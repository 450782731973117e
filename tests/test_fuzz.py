import pytest

from tests.fuzz.trial import trial


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("first", range(0, 100, 20))
def test_random_graphs_match_eager(first):
    assert sum(trial(seed) for seed in range(first, first + 20)) >= 10
