"""Importing a traced graph node by node, with its views, mutation and data-dependent sizes."""

import math
import operator
import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, TypeVar

import sympy
import torch
from torch import fx
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.node import map_aggregate, map_arg
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

from ptec import ops, shapes
from ptec.errors import PtecWarning, UnsupportedError
from ptec.frontend.capture.patches.bodies import warn_if_one_sided
from ptec.frontend.checks import ASSERT, is_in_doubt, sort_checks
from ptec.frontend.graphs import mutates, python_notes
from ptec.frontend.importer.aliasing import Boxed, Variable, ViewOrCopy
from ptec.frontend.importer.calls import Importer, complete
from ptec.frontend.importer.complex_views import ComplexView, changes_elements
from ptec.frontend.importer.custom import has_out_variant
from ptec.frontend.importer.custom_bodies import as_declared, blaming_body, body_of, trace_body
from ptec.frontend.importer.lengths import Lengths
from ptec.frontend.importer.progress import Side
from ptec.frontend.importer.registry import rules_for
from ptec.frontend.importer.routes import View
from ptec.frontend.importer.scalars import call_scalar
from ptec.frontend.importer.sharing import aliased_operands, sharing_condition
from ptec.frontend.importer.subclasses import Wrapper
from ptec.frontend.importer.tracing import Trace, leaves, variables
from ptec.frontend.importer.unbounded import refuse_unbounded
from ptec.frontend.origins import origin_of
from ptec.frontend.squeezes import is_squeeze, warn_if_rank_varies
from ptec.frontend.symbolic import SYMBOLIC, Symbols
from ptec.ir import Node, TensorType, Trait, Value
from ptec.ops import from_torch, to_torch
from ptec.ops.refusals import Refusals
from ptec.shapes import Dim, Expr

# These write to arguments that they do not return, which their rules report as side effects.
_TRACKING = (torch.ops.aten._native_batch_norm_legit.default, torch.ops.aten._batch_norm_with_update.default)
# Each write goes through all of a chain of `ViewOrCopy`, so a chain is followed only so far.
_LONGEST_CHAIN = 16
_ITEMS = (torch.ops.aten.item.default, torch.ops.aten._local_scalar_dense.default)
_DEEPEST_EXPRESSION = 48


_HIGHER_ORDER: dict[str, Callable[..., Any]] = {}
_Lowering = TypeVar("_Lowering", bound=Callable[..., Any])


def higher_order(name: str) -> Callable[[_Lowering], _Lowering]:
    """Registers how an operator that holds graphs is imported. The function takes the Walker, then the arguments."""

    def register(lower: _Lowering) -> _Lowering:
        _HIGHER_ORDER[name] = lower
        return lower

    return register


def read(tree: Any) -> Any:
    return map_aggregate(tree, lambda x: x.read() if isinstance(x, Variable) else x)


def fresh(tree: Any) -> Any:
    return map_aggregate(tree, lambda x: Variable(x) if isinstance(x, Value) else x)


def _arguments(node: fx.Node, value_of: Callable[[fx.Node], Any]) -> tuple[Any, Any]:
    return map_arg((node.args, node.kwargs), value_of)


def inline(b: Importer, trace: Trace, operands: list[Any]) -> Any:
    """Imports a decomposition. A refusal within it is a refusal of the call that it stands for."""
    return read(Walker(b, trace.symbols, trace.result).run(trace.result, fresh(operands)))


@cache
def _functional(op: OpOverload) -> OpOverload:
    """The variant of an in-place or `out=` operator that returns its result instead."""

    def parameters(candidate: OpOverload) -> list[str]:
        return [str(a.type) for a in candidate._schema.arguments if not a.is_out]

    name = op._opname
    names = [f"__{name[3:]}"] if name.startswith("__i") else [name.removesuffix("_"), f"{name}functional"]
    for packet in filter(None, (getattr(getattr(torch.ops, op.namespace), n, None) for n in names)):
        for candidate in (getattr(packet, overload) for overload in packet.overloads()):
            if not candidate._schema.is_mutable and parameters(candidate) == parameters(op):
                return candidate  # type: ignore[no-any-return]
    if rules_for(op._schema.name, op._schema.overload_name):
        return op  # Its rule gives the new value.
    raise UnsupportedError("it changes its arguments, and has no form that does not")


def _has_functional(op: OpOverload) -> bool:
    """Whether a custom operator that changes its arguments has a twin that does not, and that needs no tracing."""
    try:
        twin = _functional(op)
    except UnsupportedError:
        return False
    return twin is op or not body_of(twin) or has_out_variant(twin)


def _is_view_of(value: Any, operands: list[Any]) -> bool:
    while isinstance(value, Value) and value not in operands and value.node and Trait.MOVES in value.node.op.traits:
        value = value.node.inputs[0]
    return isinstance(value, Value) and (value in operands or value.is_constant)


def _retyped(recorded: Trace | None, source: TensorType, other: TensorType) -> Trace | None:
    """What a view would have recorded, had its operand been of another element type."""
    if not recorded or source.shape != other.shape or not isinstance(fake := recorded.result, FakeTensor):
        return None
    if from_torch(fake.dtype) is not source.dtype:
        return None
    with fake.fake_mode:
        return Trace(torch.empty(fake.shape, dtype=to_torch(other.dtype)), recorded.symbols, recorded.node)


def _view_of(parent: Variable, value: Value, view: View, op: OpOverload, shares: Expr | None) -> Variable:
    if changes_elements(parent.read(), value, op._opname):
        return ComplexView(value, parent, view, op._opname)
    return Variable(value, parent, view) if shares is None else ViewOrCopy(value, parent, view, shares)


class Walker:
    """Imports a graph and those nested in it. With `refusals`, it notes what it cannot lower and goes on."""

    def __init__(self, b: Importer, symbols: Symbols, root: fx.GraphModule, refusals: Refusals | None = None) -> None:
        self.b, self.symbols, self.refusals = b, symbols, refusals
        self._lengths = Lengths(symbols)
        self._root, self._mutates = root, mutates(root)
        self._named: dict[tuple[Node, Expr], Expr] = {}  # By the end of the block in which the symbol is bound.
        self.definitions: dict[Expr, tuple[Side, ...]] = {}  # Of the symbols that branches written in Python bind.
        self.is_trying = False  # Whether a loop's body is being imported only to learn its bounds.

    def run(self, module: fx.GraphModule, operands: Sequence[Any]) -> Any:
        """Operands and results hold Variables for tensors."""
        env: dict[fx.Node, Any] = dict(zip(module.graph.find_nodes(op="placeholder"), operands, strict=True))
        for node, operand in env.items():
            self._learn(node.meta.get("val"), read(operand))
        outer = self.b.origin, self.symbols.checks
        self.symbols.checks, added = sort_checks(module.graph)
        self.symbols.ranges = self.symbols.ranges | {
            unknown: ValueRanges(-int_oo, self.symbols.ranges[unknown].upper)
            for unknown in added.values()
            if unknown in self.symbols.ranges and not self.symbols.knows(unknown)
        }
        for node in module.graph.nodes:
            if node.op == "get_attr":
                attribute = operator.attrgetter(node.target)(module)
                env[node] = Variable(self.b.constant(attribute)) if isinstance(attribute, torch.Tensor) else attribute
            elif node.op == "call_function" and node not in added:
                env[node] = self._call_or_refuse(node, env)
            elif node in added and self.refusals and is_in_doubt(node):
                self._warn_of_floor(node, env[node.all_input_nodes[0]])
        self.b.origin, self.symbols.checks = outer
        return map_arg(module.graph.output_node().args[0], env.__getitem__)

    def _warn_of_floor(self, check: fx.Node, condition: Any) -> None:
        if condition is not True:
            value = check.all_input_nodes[0].all_input_nodes[0]
            warnings.warn(
                f"The saved program needs {condition} of the value {origin_of(value)}, and does not say whether the "
                "model checks that or export assumed it. The file will not check it. Export with ptec.export, which "
                "records which it is, or give the Dim min=2.",
                PtecWarning,
                stacklevel=2,
            )

    def _call_or_refuse(self, node: fx.Node, env: dict[fx.Node, Any]) -> Any:
        if self.refusals is None:
            return self._call(node, env)
        if "stack_trace" in node.meta:
            self.b.origin = origin_of(node)
        if is_squeeze(node):
            warn_if_rank_varies(node, env[node.all_input_nodes[0]].read(), self.b.origin)
        try:
            results = self._call(node, env)
        except UnsupportedError as error:
            name = node.target if isinstance(node.target, OpOverload) else getattr(node.target, "__name__", node.target)
            self.refusals.add(str(name).removesuffix(".default"), str(error), self.b.origin)
            return map_aggregate(node.meta.get("val"), self._stand_in)
        for result in leaves(results):
            if isinstance(result, Variable) and node.target is not operator.getitem:
                refuse_unbounded(node, result.read(), self.b.origin)
        return results

    def _stand_in(self, fake: Any) -> Any:
        """Something of the type of a result that was refused, so that the rest of the graph can be examined."""
        if isinstance(fake, torch.Tensor):
            return Variable(self.b.empty(map(self._stand_in, fake.shape), from_torch(fake.dtype)))
        if isinstance(fake, SYMBOLIC):
            for unknown in fake.node.expr.free_symbols - self.symbols.known.keys():
                self.symbols.known[unknown] = self.b.new_symbol("u", 0, 1 << 20)
            try:
                return self.symbols.convert(fake)
            except UnsupportedError:
                return self.b.new_symbol("u", 0, 1 << 20, fake.node.pytype)
        return fake

    def _call(self, node: fx.Node, env: dict[fx.Node, Any]) -> Any:
        target, known = node.target, self.b.function.symbol_count
        args, kwargs = _arguments(node, env.__getitem__)
        if target is operator.getitem:
            return args[0][args[1]]
        if target is ASSERT:
            return self.b.guard(args[0], (python_notes(node) and args[1]) or f"the model checks that {args[0]}")
        if target in _ITEMS and isinstance(args[0], Boxed) and not args[0].version:
            return self._settle_scalar(node.meta["val"], args[0].number)
        if isinstance(target, OpOverload):
            wrapper = next((leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, Wrapper)), None)
            return wrapper.lower(target, args) if wrapper else self._operator(node, target, args, kwargs, env)
        name = getattr(target, "__name__", "")
        if isinstance(target, HigherOrderOperator) and (notes := python_notes(node)):
            return self._settle(node, _HIGHER_ORDER[f"python_{name}"](self, notes, *args), known=-1)
        if isinstance(target, HigherOrderOperator) and name in _HIGHER_ORDER:
            if name == "cond" and isinstance(args[0], bool):
                warn_if_one_sided(self._root, node, self.b.origin)
            return self._settle(node, _HIGHER_ORDER[name](self, *args, **kwargs), known)
        if not any(isinstance(leaf, Variable) for leaf in leaves(args)):
            return self._shallow(call_scalar(self.b, name, args))
        raise UnsupportedError("the runtime has nothing like it")

    def _operator(self, node: fx.Node, op: OpOverload, args: Any, kwargs: Any, env: dict[fx.Node, Any]) -> Any:
        recorded = Trace(node.meta["val"], self.symbols, node) if "val" in node.meta else None
        if torch.Tag.inplace_view in op.tags:
            op = _functional(op)
        elif op._schema.is_mutable and body_of(op) and not _has_functional(op):
            return self._mutating_body(node, op, complete(op, args, kwargs))
        elif op._schema.is_mutable and op not in _TRACKING:
            return self._in_place(op, args, kwargs, recorded)
        self.b.side_effects = {}
        known = self.b.function.symbol_count
        results = self.b.lower(op, self._lengths.corrected(op, read(args)), read(kwargs), recorded)
        results = map_aggregate(results, self._shallow)
        self._lengths.note(node.meta.get("val"), results)
        for position, value in self.b.side_effects.items():
            args[position].write(self.b, value)
        shares = self._sharing(node, args) if self._mutates else None
        if shares is not None:
            parents: list[Any] = [node.args[0]]
        else:
            parents = self._aliased(node, op, results, variables(read((args, kwargs)))) if self._mutates else []
        if not any(parents):
            return self._settle(node, fresh(results), known)

        def view(index: int, parent: fx.Node, base: Value) -> Value:
            args, kwargs = _arguments(node, lambda n: base if n is parent else read(env[n]))
            trace = recorded if base.type == types[parent] else _retyped(recorded, types[parent], base.type)
            result: Value = leaves(self.b.lower(op, self._lengths.corrected(op, args), kwargs, trace))[index]
            return result

        types = {parent: env[parent].read().type for parent in parents if parent}
        tracked = [
            _view_of(env[parent], value, partial(view, index, parent), op, shares) if parent else fresh(value)
            for index, (value, parent) in enumerate(zip(leaves(results), parents, strict=True))
        ]
        for fake, value in zip(leaves(node.meta.get("val")), leaves(results), strict=False):
            self._learn(fake, value)
        return tracked[0] if isinstance(results, Value) else tracked

    def _mutating_body(self, node: fx.Node, op: OpOverload, arguments: Any) -> Any:
        """The body is given the caller's own Variables, so that its writes reach them and their views."""
        known = self.b.function.symbol_count
        operands = [leaf for leaf in leaves(arguments) if isinstance(leaf, Variable | Expr)]
        with blaming_body(op):
            trace = trace_body(op, read(arguments))
            results = Walker(self.b, trace.symbols, trace.result).run(trace.result, operands)
            if any(result.alias_info for result in op._schema.returns):
                return results
            results = as_declared(self.b, read(results), Trace(node.meta.get("val"), self.symbols))
        return self._settle(node, fresh(results), known)

    def _in_place(self, op: OpOverload, args: Any, kwargs: Any, recorded: Trace | None) -> Any:
        outs = [a.name for a in op._schema.arguments if a.is_out]
        written = [kwargs[name] for name in outs] or args[0]
        inputs = {name: value for name, value in kwargs.items() if name not in outs}
        results = self.b.lower(_functional(op), read(args), read(inputs), recorded)
        for variable, value in zip(leaves(written), leaves(results), strict=True):
            variable.write(self.b, value)
        return written[0] if len(outs) == 1 else written

    def _shallow(self, result: Any) -> Any:
        """Gives a symbol to each size or scalar that a long chain of steps has nested deeply."""
        if isinstance(result, Value):
            return self.b.respell(result, tuple(map(self._shallow, result.shape)))
        if not isinstance(result, Expr) or result.depth <= _DEEPEST_EXPRESSION:
            return result
        if (place := (self.b.anchor, result)) not in self._named:
            self._named[place] = self.b.new_symbol("u", result.lo, result.hi, result.kind)
            self.b.insert(ops.BIND, value=result).binds = (self._named[place],)
        return self._named[place]

    def _sharing(self, node: fx.Node, args: Any) -> Expr | None:
        shares = sharing_condition(node, self.symbols)
        if shares is None or args[0].depth < _LONGEST_CHAIN:
            return shares
        warnings.warn(
            f"The call {self.b.origin} gives a view at some sizes and a copy at others, but so far down a chain of "
            "such calls the file always does as for the example. Use .clone() before writing to its result.",
            PtecWarning,
            stacklevel=2,
        )
        return None

    def _aliased(self, node: fx.Node, op: OpOverload, results: Any, operands: list[Any]) -> list[Any]:
        """For each result, the operand that it is a view of."""
        declared = any(result.alias_info for result in op._schema.returns)
        is_composite = op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
        if is_composite and (declared or any(_is_view_of(value, operands) for value in leaves(results))):
            found = aliased_operands(node)
            if found is not None:
                return found
        return [node.args[0]] * len(leaves(results)) if declared else []

    def _learn(self, fake: Any, value: Any) -> None:
        """Takes the symbols that first appear in `fake` to stand for the matching parts of `value`."""
        if isinstance(fake, torch.Tensor) and isinstance(value, Value):
            for size, dim in zip(fake.shape, value.shape, strict=False):
                self._learn(size, dim)
        elif isinstance(fake, SYMBOLIC) and fake.node.expr.is_Symbol:
            self.symbols.known.setdefault(fake.node.expr, value)

    def _settle(self, node: fx.Node, results: Any, known: int) -> Any:
        """Gives the results' data-dependent sizes the ranges, or the values, that the graph says they have.

        Strict export does not mark the nodes that have such sizes, so `known` counts the symbols before this one.
        """
        has_new_sizes = node.meta.get("unbacked_bindings") or self.b.function.symbol_count > known
        if not has_new_sizes or node.meta.get("val") is None:
            return results
        fakes = iter(leaves(node.meta["val"]))

        def settle(result: Any) -> Any:
            fake = next(fakes)
            if not isinstance(result, Variable):
                return self._settle_scalar(fake, result)
            if not (value := result.read()).rank:
                return result
            shape = [self._settle_size(size, dim) for size, dim in zip(fake.shape, value.shape, strict=True)]
            return Variable(self.b.respell(value, shape))

        return map_aggregate(results, settle)

    def _settle_size(self, fake: Any, ours: Dim) -> Any:
        """A size that comes of the inputs' alone is ours to say: export takes `x[:2]` for two rows, even of one."""
        inputs = shapes.symbols_in([x.shape for x in self.b.function.body.parameters])
        is_known = not isinstance(fake, SYMBOLIC) or self.symbols.knows(fake.node.expr)
        return (
            ours if is_known and isinstance(ours, Expr) and ours.symbols <= inputs else self._settle_scalar(fake, ours)
        )

    def _settle_scalar(self, fake: Any, ours: Any) -> Any:
        expr = fake.node.expr if isinstance(fake, SYMBOLIC) else sympy.sympify(fake)
        if ours is None or shapes.kind_of(ours) is not int:
            self._learn(fake, ours)
        elif self.symbols.knows(expr):
            theirs = self.symbols.convert(expr)
            self.b.guard(shapes.equal(ours, theirs), f"a value that depends on data must equal {theirs}")
            return theirs if shapes.upper(theirs) < math.inf else ours
        elif expr.is_Symbol:
            ours = self.symbols.known[expr] = self.b.assume(ours, *self.symbols.checked_range(expr))
        return ours
