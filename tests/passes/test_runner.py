import pytest
import torch

import ptec
from ptec import ops
from ptec.passes import Pass, Rules
from ptec.passes.runner import PassError
from tests.ir.support import after, built, tensor


def subtraction():
    return built(lambda b, x, y: b.sub(x, y), tensor(2), tensor(2))


def test_a_bug_names_its_pass():
    with pytest.raises(PassError, match='The pass "broken" failed on f: ZeroDivisionError'):
        after(Pass("broken", lambda *_: 1 / 0), subtraction())


def test_rules_that_cycle_are_named():
    rules = Rules()

    @rules.on(ops.SUB)
    def there(b, node):
        return b.add(*node.inputs)

    @rules.on(ops.ADD)
    def back(b, node):
        return b.sub(*node.inputs)

    with pytest.raises(PassError, match="go round in a cycle: there, back"):
        after(rules, subtraction())


def test_the_ir_is_written_after_each_pass(tmp_path, monkeypatch):
    monkeypatch.setenv("PTEC_DUMP_IR", str(tmp_path / "ir"))
    ptec.compile(torch.nn.Tanh(), (torch.ones(3),))
    dumps = {path.name: path.read_text() for path in (tmp_path / "ir").iterdir()}
    assert "tanh(" in dumps["forward.00.import.txt"]
    [partitioned] = (text for name, text in dumps.items() if name.endswith(".partition.txt"))
    assert "delegate(" in partitioned
