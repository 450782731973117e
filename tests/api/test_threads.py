"""Threads that compile at once."""

import logging
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.export import Dim

import ptec
from tests.support import exported


def global_state():
    return sys.stderr, logging.root.manager.disable, torch.nn.Module.__call__, max, list(warnings.filters)


def test_threads_give_the_same_bytes_as_one_and_leave_nothing_patched(tmp_path):
    def export():  # renorm goes through a decomposition.
        return exported(lambda x: x.renorm(2, 0, 1.0)[1:].sin(), (torch.ones(4, 8),), [{0: Dim("n", max=9)}])

    def build(source):
        return ptec.compile(source or export()).to_bytes()

    torch.export.save(export(), path := tmp_path / "model.pt2")
    alone, before, interval = [build(None), build(path)], global_state(), sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        with ThreadPoolExecutor(3) as pool:
            assert list(pool.map(build, [None, path] * 3)) == alone * 3
    finally:
        sys.setswitchinterval(interval)
    assert global_state() == before
