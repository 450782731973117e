import itertools
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ptec
from ptec.errors import MemoryBudgetError, PtecError
from ptec.memory import pack
from ptec.memory.best_fit import best_fit
from ptec.memory.bounds import align, check, lower_bound, peak
from ptec.memory.problem import simplify
from ptec.memory.search import Search


def height(buffers, offsets):
    return max((at + size for (start, end, size), at in zip(buffers, offsets, strict=True) if start < end), default=0)


def together(a, b):
    return max(a[0], b[0]) < min(a[1], b[1])


def overlaps(buffers, offsets):
    pairs = itertools.combinations(zip(buffers, offsets, strict=True), 2)
    return any(together(a, b) and together((x, x + a[2]), (y, y + b[2])) for (a, x), (b, y) in pairs)


def test_the_oracle_sees_an_overlap():
    assert overlaps([(0, 2, 4), (1, 3, 4)], [0, 3])
    assert not overlaps([(0, 2, 4), (1, 3, 4)], [0, 4])


def least_height(buffers, alignment):
    """Some order of dropping the buffers onto one another gives the best placement."""
    heights = []
    for order in itertools.permutations(buffers):
        offsets = []
        for buffer in order:
            roofs = (at + other[2] for at, other in zip(offsets, order, strict=False) if together(buffer, other))
            offsets.append(align(max(roofs, default=0), alignment))
        heights.append(height(order, offsets))
    return min(heights)


def scattered(rng, count, least=0):
    starts = [rng.randrange(-3, count) for _ in range(count)]
    return [(start, start + rng.randint(least, 8), rng.randint(least, 12)) for start in starts]


def jigsaw(seed, count, capacity):
    """Fills `capacity` bytes exactly at every moment, so a placement exists but has no slack."""
    rng = random.Random(seed)
    edges = [0, *sorted(rng.sample(range(1, capacity), 7)), capacity]
    live = [(0, high - low) for low, high in itertools.pairwise(edges)]
    done = []
    for time in range(1, count // 2):
        at = rng.randrange(len(live) - 1)
        done += [(start, time, size) for start, size in live[at : at + 2]]
        room = live[at][1] + live[at + 1][1]
        cut = rng.randrange(1, room)
        live[at : at + 2] = [(time, cut), (time, room - cut)]
    done += [(start, count, size) for start, size in live]
    rng.shuffle(done)
    return done


def network(seed, layers):
    """A repeated block of short-lived activations, a mask that all layers read, and an output from each."""
    rng = random.Random(seed)
    block = [(rng.choice([2, 2, 2, 3, 3, 4, 6, 10]), rng.choice([1, 1, 1, 2, 3, 4, 8]) * 98304) for _ in range(30)]
    steps = len(block) * layers
    activations = [(time, time + life, size) for time, (life, size) in enumerate(block * layers)]
    return [*activations, (2, steps - 9, 65536), *((time, steps + 9, 32768) for time in range(3, steps, len(block)))]


def run_python(code, **environment):
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.mark.parametrize("alignment", [1, 3, 16])
def test_live_buffers_never_overlap(alignment):
    rng = random.Random(alignment)
    for _ in range(150):
        buffers = scattered(rng, rng.randrange(40))
        offsets = pack(buffers, alignment=alignment)
        assert not overlaps(buffers, offsets)
        assert all(type(at) is int and at >= 0 and at % alignment == 0 for at in offsets)
        assert align(height(buffers, offsets), alignment) >= lower_bound(buffers, alignment)


@pytest.mark.parametrize("alignment", [1, 4])
def test_search_agrees_with_brute_force(alignment):
    rng = random.Random(alignment)
    for _ in range(100):
        buffers = scattered(rng, 5, least=1)
        buffers.append(rng.choice(buffers))  # twins are banned together
        least = least_height(buffers, alignment)
        problem = simplify(buffers, alignment)
        search = Search(problem, compiled=False)
        offsets = search.fit(least, 10**7)
        assert problem.height(offsets) == least
        assert not overlaps([buffers[index] for index in problem.origin], offsets)
        assert all(at % alignment == 0 for at in offsets)
        assert search.fit(least - 1, 10**7) is None
        assert search.impossible


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("mirrored", [False, True])
def test_fits_exactly_where_best_fit_does_not(seed, mirrored):
    buffers = [(-end, -start, size) if mirrored else (start, end, size) for start, end, size in jigsaw(seed, 80, 1000)]
    problem = simplify(buffers, 1)
    assert problem.height(best_fit(problem, 1000)) > 1000
    offsets = pack(buffers, capacity=1000)
    assert height(buffers, offsets) == 1000
    assert not overlaps(buffers, offsets)
    assert pack(buffers, capacity=1000) == offsets


def test_numba_and_plain_python_find_the_same_placement():
    problem = simplify(jigsaw(0, 80, 1000), 1)
    plain, compiled = (Search(problem, compiled=flag).fit(1000, 10**7) for flag in (False, True))
    assert problem.height(plain) == 1000
    assert plain == compiled


def test_search_stops_at_its_budget():
    search = Search(simplify(jigsaw(0, 80, 1000), 1), compiled=False)
    assert search.fit(1000, 100) is None
    assert not search.impossible


@pytest.mark.parametrize("seed", range(20))
def test_networks_come_within_one_percent_without_numba(seed, monkeypatch):
    monkeypatch.setitem(sys.modules, "ptec.memory.compiled", None)
    buffers = network(seed, 8)
    assert height(buffers, pack(buffers, alignment=16)) <= 1.01 * lower_bound(buffers, 16)


def test_a_long_network():
    buffers = network(0, 1000)
    assert height(buffers, pack(buffers, alignment=16)) <= 1.01 * lower_bound(buffers, 16)


def test_easy_problems_import_nothing_heavy():
    code = "import sys, ptec.memory; ptec.memory.pack([(0, 2, 8)]); print({'numba', 'torch'} & set(sys.modules))"
    assert run_python(code) == "set()"


def test_search_runs_with_nowhere_to_cache(tmp_path):
    shutil.copytree(Path(ptec.__file__).parent, tmp_path / "ptec", ignore=shutil.ignore_patterns("__pycache__"))
    blocker = tmp_path / "ptec/memory/__pycache__"
    blocker.touch()  # a file in the folder's place stops even root
    code = (
        "from ptec.memory import problem, search;"
        "print(search.__file__, sorted(search.Search(problem.simplify([(0, 1, 4)] * 2, 1), compiled=True).fit(8, 999)))"
    )
    homes = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(blocker))
    assert run_python(code, PYTHONPATH=str(tmp_path), **homes) == f"{tmp_path / 'ptec/memory/search.py'} [0, 4]"


def test_edges():
    assert pack([]) == pack([], capacity=0) == []
    assert pack([(0, 5, 0), (2, 2, 9)], capacity=0) == [0, 0]
    assert pack([(0, 1, 8), (1, 2, 8)]) == [0, 0]
    assert pack(iter([(0, 2, 2**70), (1, 3, 1)])) == [0, 2**70]
    assert pack(np.array([[0, 2, 8], [1, 3, 4]], np.int32), capacity=np.int64(12), alignment=np.uint8(4)) == [0, 8]


def test_the_topmost_buffer_needs_no_padding():
    assert pack([(0, 1, 9), (0, 1, 8)], capacity=17, alignment=8) == [8, 0]


def test_a_missed_capacity_says_why():
    with pytest.raises(MemoryBudgetError, match="2,000 bytes are live at once, more than the capacity of 1,999"):
        pack([(0, 2, 1000), (1, 3, 1000)], capacity=1999)
    with pytest.raises(MemoryBudgetError, match=r"capacity of 8 bytes exists.*\(9 is enough\)"):
        pack([(0, 1, 1), (0, 1, 1)], capacity=8, alignment=8)


@pytest.mark.parametrize(
    ("buffers", "options", "message"),
    [
        (None, {}, "buffers must be a list"),
        (np.array(3), {}, "buffers must be a list"),
        ([(0, 1)], {}, "buffer 0 must be three integers"),
        ([(0, 1, 1), 7], {}, "buffer 1 must be three integers"),
        ([(0, 1, 2.0)], {}, "three integers"),
        ([(2, 1, 4)], {}, "before its start"),
        ([(0, 1, -4)], {}, "size -4"),
        ([], {"alignment": 0}, "alignment must be at least 1"),
        ([], {"capacity": -1}, "capacity must be at least 0"),
        ([], {"capacity": "1k"}, "capacity must be an integer"),
    ],
)
def test_bad_arguments(buffers, options, message):
    with pytest.raises(PtecError, match=message):
        pack(buffers, **options)


def test_bound_and_peak_agree_with_counting():
    rng = random.Random(0)
    for _ in range(100):
        buffers = scattered(rng, rng.randrange(20))
        moments = [[i for i, b in enumerate(buffers) if b[0] <= time < b[1] and b[2]] for time in range(-3, 30)]
        loads = [sum(align(buffers[i][2], 4) for i in live) for live in moments]
        assert lower_bound(buffers, 4) == max(loads)
        assert peak(buffers, 4) == moments[loads.index(max(loads))]


def test_the_sweep_agrees_with_all_pairs():
    rng = random.Random(0)
    verdicts = set()
    for _ in range(500):
        buffers = scattered(rng, 7)
        offsets = [rng.randrange(50) for _ in buffers]
        verdicts.add(overlaps(buffers, offsets))
        if overlaps(buffers, offsets):
            with pytest.raises(AssertionError, match="overlaps"):
                check(buffers, offsets)
        else:
            check(buffers, offsets)
    assert verdicts == {False, True}
