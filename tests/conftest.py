"""Options for running the tests on Arm, and for failing where a tool is missing."""

import gc
import os
import sys
import zlib
from types import ModuleType

import pytest

from tests import arm

_RUN_FILES = {"check", "Loaded", "Emulated", "trial"}


def pytest_addoption(parser):
    parser.addoption("--cpu", help="Run files on this emulated Arm core, and leave out the tests that run none.")
    parser.addoption("--loader", choices=("file", "mmap", "buffer"), default="buffer", help="With --cpu.")
    parser.addoption("--share", metavar="K/N", help="Run only the Kth of N shares of the tests.")


def pytest_configure(config):
    gc.set_threshold(50_000)  # Tracing makes many small objects, and collecting them often takes an eighth of the time.
    arm.CORE = config.getoption("--cpu")
    arm.LOADER = config.getoption("--loader")


def _can_run_files(module):
    """Whether it imports a way to run a file on the runtime, itself or through another module of the tests."""
    seen, pending = set(), [vars(module)]
    while pending:
        for name, value in pending.pop().items():
            home = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
            if not isinstance(home, str) or not home.startswith("tests."):
                continue
            if name in _RUN_FILES:
                return True
            if home not in seen and home not in ("tests.support", "tests.arm"):
                seen.add(home)
                pending.append(vars(sys.modules[home]))
    return False


def _is_in_share(item, share):
    part, parts = map(int, share.split("/"))
    return zlib.crc32(item.nodeid.encode()) % parts == part - 1


def pytest_collection_modifyitems(config, items):
    kept = items
    if config.getoption("--cpu"):
        modules = set(filter(_can_run_files, {item.module for item in items}))
        kept = [item for item in kept if item.module in modules]
    if share := config.getoption("--share"):
        kept = [item for item in kept if _is_in_share(item, share)]
    config.hook.pytest_deselected(items=list(set(items) - set(kept)))
    items[:] = kept


def _fail_if_required(report):
    """A test that lacks a tool skips with "needs TOOL". `.ci/run` names those that it installed in PTEC_REQUIRE."""
    if not report.skipped or not isinstance(report.longrepr, tuple):
        return
    reason = report.longrepr[2]
    if any(f"needs {tool}" in reason for tool in os.environ.get("PTEC_REQUIRE", "").split(",") if tool):
        report.outcome = "failed"
        report.longrepr = f"{reason}, which PTEC_REQUIRE says is installed"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    _fail_if_required(report)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    _fail_if_required(report)
    return report
