import pytest

from tests.fuzz.python.trial import trial


@pytest.mark.parametrize("seed", range(1, 13))
def test_a_random_program_matches_eager_or_is_refused(seed):
    outcome, detail = trial(seed)
    assert not outcome.startswith("FAIL"), detail
