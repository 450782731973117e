"""Differential testing: seeded random graphs, on both backends against eager. `python -m tests.fuzz COUNT [FIRST]`."""
