"""Building a function by hand, running passes on it, and reading what they leave."""

import inspect

import torch

from ptec import ir, ops
from ptec.dtypes import DType
from ptec.passes import runner, simplifying
from ptec.target import Target


def tensor(*shape, dtype=DType.float32):
    return ir.TensorType(dtype, shape)


def built(body, *types):
    """The function that returns `body(b, *inputs)`. Its inputs have the names of `body`'s parameters."""
    torch.manual_seed(0)
    function = ir.Function("f", ir.Block(types))
    names = list(inspect.signature(body).parameters)[1:]
    function.inputs = list(map(ir.Input, names, function.body.parameters))
    results = body(ops.Builder(function, Target()), *function.body.parameters)
    function.body.end.set_inputs([results] if isinstance(results, ir.Value) else results)
    return function


def lines(function):
    return [line.strip() for line in ir.show(function).splitlines()[1:]]


def operations(function):
    return [node.op.name for node in function.body.walk()]


def after(step, function, target=None):
    """`step` is a pass, or rules to simplify by. The IR is verified before and after."""
    step = step if isinstance(step, runner.Pass) else simplifying("rules", step)
    runner.run([step], function, target or Target(), [runner.verifying])
    return function
