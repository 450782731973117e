"""One random program, which must match eager or be refused."""

import importlib.util
import re
import tempfile
import traceback
import warnings
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import torch

import ptec
from ptec.errors import PtecWarning
from tests.fuzz.python.programs import source
from tests.support import BACKENDS, Loaded, assert_same, compiled

MATCHED = "match eager"
_COUNTS = (3, 6, 1, 2, 5, 4, 6, 3)
# Any other refusal is a limit that nobody chose.
_REASONS = ("a global, a class or a closure holds", "may be the same one", "statements of their own", "Use .clone()")


def _model(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.Model().eval()


def _expected(model, calls):
    """Up to the first call that eager rejects, after which the state means nothing."""
    for x in calls:
        after = x.clone()
        try:
            yield [*(result.clone() for result in model(after)), after]
        except ValueError:
            yield None
            return


def _compared(method, calls, expected):
    for number, (x, want) in enumerate(zip(calls, expected, strict=False)):
        try:
            got = [*method(after := x.clone()), after]
        except RuntimeError:
            return (MATCHED, "") if want is None else ("FAIL to run", f"call {number}")
        if want is None:
            return "FAIL to raise", f"call {number}"
        try:
            assert_same(got, want, tolerance=0)
        except AssertionError as error:
            return "FAIL by differing", f"call {number}: {error}"
    return MATCHED, ""


def _judged(seed, path):
    generator = torch.Generator().manual_seed(seed)
    calls = [torch.randint(-4, 5, (count, 3), generator=generator).float() for count in _COUNTS]
    expected = list(_expected(_model(path), calls))
    if expected[0] is None:
        return "are rejected by eager on the example", ""
    dims = [{0: torch.export.Dim("n", min=1, max=max(_COUNTS))}]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            program = ptec.export(_model(path), (calls[0].clone(),), dynamic_shapes=dims)
            file = compiled(program, backend=BACKENDS[seed % 2])
        except ptec.PtecError as error:
            reason = next((reason for reason in _REASONS if reason in str(error)), None)
            if "differs from eager's on the example" in str(error):
                return "FAIL on the example", str(error)
            return (f"are refused: {reason}", "") if reason else ("are refused otherwise", str(error))
    outcome, detail = _compared(Loaded(file), calls, expected)
    said = [str(warning.message) for warning in caught if warning.category is PtecWarning]
    is_warned = any(re.search("cannot be kept|goes the other way", message) for message in said)
    return ("are warned of, and differ", "\n".join(said)) if is_warned and outcome != MATCHED else (outcome, detail)


@contextmanager
def _quickly(seed):
    """Strict mode takes a quarter of the time to fail on nearly every program, so only some seeds try it."""
    failing = mock.patch("torch.export._trace._strict_export", side_effect=NotImplementedError)
    with failing if seed % 10 else nullcontext(), torch._dynamo.config.patch(fake_tensor_cache_enabled=False):
        yield


def trial(seed):
    """An outcome, which begins with FAIL if it is one, and its details."""
    with tempfile.TemporaryDirectory() as folder, torch.no_grad(), _quickly(seed):
        (path := Path(folder, f"random_program_{seed}.py")).write_text(source(seed))
        try:
            return _judged(seed, path)
        except Exception:
            return "FAIL with an internal error", traceback.format_exc(limit=-4)
