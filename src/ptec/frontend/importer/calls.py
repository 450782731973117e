"""Lowering one ATen call to the IR: by a rule of ours, a runtime kernel, or PyTorch's decomposition."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch._ops import OpOverload
from torch.fx.node import map_aggregate

from ptec.dtypes import HALVES, DType
from ptec.errors import UnsupportedError
from ptec.frontend.importer import custom, custom_bodies, tracing
from ptec.frontend.importer.complex_pairs import ComplexBuilder, is_complex
from ptec.frontend.importer.registry import Rule, rules_for
from ptec.frontend.importer.tracing import Arguments, Trace, leaves
from ptec.frontend.symbolic import SYMBOLIC
from ptec.ir import Function, TensorType, Value
from ptec.ops import from_torch
from ptec.ops.calls import torch_operator
from ptec.target import Kernel, Target

_RANDOM = torch.Tag.nondeterministic_seeded


def widened(dtype: DType) -> DType:
    return DType.float32 if dtype in HALVES else dtype


def complete(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Arguments:
    """Every argument of the schema, the keyword-only ones by name."""
    positional, named = [], {}
    for index, parameter in enumerate(op._schema.arguments):
        value = args[index] if index < len(args) else kwargs.get(parameter.name, parameter.default_value)
        if isinstance(value, torch.dtype):
            value = from_torch(value)
        elif type(value) is int and "ScalarType" in str(parameter.real_type):
            value = DType(value)
        elif type(value) is int and (count := parameter.N):  # type: ignore[attr-defined]
            value = [value] * count  # `int[2] stride` may be given as one number.
        if parameter.kwarg_only:
            named[parameter.name] = value
        else:
            positional.append(value)
    return tuple(positional), named


class Importer(ComplexBuilder):
    """The builder that rules are given. It also knows the call being lowered, and can lower further calls."""

    def __init__(self, function: Function, target: Target, inline: Callable[["Importer", Trace, list[Any]], Any]):
        super().__init__(function, target)
        self._inline = inline
        self._traces: dict[Any, Trace] = {}
        self._active: list[Any] = []
        self._recorded: Callable[[], Trace] = NotImplemented
        # Set by the rules of operators that write to an argument without declaring it: by position, the new value.
        self.side_effects: dict[int, Value] = {}

    @property
    def operator(self) -> OpOverload:
        return cast(OpOverload, self._active[-1][0])

    @property
    def recorded(self) -> Trace:
        """The call's results as fake tensors."""
        return self._recorded()

    @property
    def dtype(self) -> DType:
        """The element type of the call's first result in eager, with half precision widened."""
        return widened(self.exact_dtype)

    @property
    def exact_dtype(self) -> DType:
        return from_torch(leaves(self._recorded().result)[0].dtype)

    @property
    def result_count(self) -> int:
        return len(leaves(self._recorded().result))

    @property
    def result_types(self) -> list[TensorType]:
        recorded = self._recorded()
        if not all(recorded.symbols.knows(n.node.expr) for x in leaves(recorded.result) for n in _sizes(x)):
            raise UnsupportedError("the size of its result depends on data")
        return [recorded.symbols.type_of(tensor) for tensor in leaves(recorded.result)]

    def aten(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """Lowers a call such as `aten("cumsum", x, 0)` or `aten("max.dim", x, 0)`. Rules may build on each other."""
        return self.lower(torch_operator(name if "::" in name else f"aten::{name}"), args, kwargs)

    def decomposed(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Traces a function that is written in PyTorch, and lowers what it does."""
        arguments = (args, kwargs)
        return self._inline(self, self._cached(tracing.trace, function, arguments), tracing.variables(arguments))

    def _cached(self, make: Callable[[Any, Arguments], Trace], function: Any, arguments: Arguments) -> Trace:
        key = (make, function, _signature(arguments), _shapes(arguments))
        if key not in self._traces:
            self._traces[key] = make(function, arguments)
        return self._traces[key]

    def lower(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], recorded: Trace | None = None) -> Any:
        """The results of a call without effects. `recorded` has them as fake tensors, if a trace already knows them."""
        arguments = complete(op, args, kwargs)
        call = (op, _signature(arguments))
        if call in self._active:
            raise UnsupportedError("PyTorch's decomposition leads back to it")
        outer = self._recorded
        self._recorded = lambda: recorded or self._cached(tracing.fake_results, op, arguments)
        self._active.append(call)
        try:
            return self._first_way(self._ways(op, any(map(is_complex, leaves(arguments)))), arguments)
        finally:
            self._recorded = outer
            self._active.pop()

    def as_for_reals(self, *args: Any, **kwargs: Any) -> Any:
        """The rule for a complex call that the operator's ordinary rules are right for."""
        schema = self.operator._schema
        ways = (partial(self._by_rule, rule) for rule in rules_for(schema.name, schema.overload_name))
        return self._first_way(ways, (args, kwargs))

    def _first_way(self, ways: Iterable[Callable[[Arguments], Any]], arguments: Arguments) -> Any:
        reasons = []
        for way in ways:
            last = self.anchor.previous
            try:
                if (result := way(arguments)) is not NotImplemented:
                    return result
            except UnsupportedError as error:
                reasons.append(error)
            while self.anchor.previous is not last:  # A way that gave up may have left guards behind.
                self.anchor.previous.erase()
        raise reasons[0] if reasons else UnsupportedError(self.target.absence(self.operator._name))

    def _ways(self, op: OpOverload, takes_complex: bool) -> Iterator[Callable[[Arguments], Any]]:
        schema, is_builtin = op._schema, op.namespace in ("aten", "prims")
        family = f"complex::{op._opname}" if takes_complex and is_builtin else schema.name
        rules = rules_for(family, schema.overload_name)
        by_rules = [partial(self._by_rule, rule) for rule in rules]
        folding = [partial(self._by_folding, op)] if _RANDOM not in op.tags and is_builtin else []
        yield from folding + by_rules if any(rule.costly for rule in rules) else by_rules + folding
        overload = f".{schema.overload_name}" if schema.overload_name else ""
        for name in (schema.name, f"{schema.name}_copy"):
            if kernel := self.target.for_functional(name + overload):
                yield partial(self._by_kernel, kernel, op, widen=False)
                yield partial(self._by_kernel, kernel, op, widen=True)
        for decomposition in tracing.decompositions(op):
            yield partial(self._by_decomposition, decomposition)
        if custom_bodies.body_of(op) and not custom.has_out_variant(op):
            yield partial(self._by_body, op)
        elif not is_builtin:
            yield lambda arguments: self._by_kernel(custom.out_variant(op, self.target), op, arguments, widen=False)

    def _widen(self, arguments: Arguments) -> Arguments:
        return map_aggregate(arguments, lambda x: self.cast(x, widened(x.dtype)) if isinstance(x, Value) else x)

    def _by_rule(self, rule: Rule, arguments: Arguments) -> Any:
        narrow = not rule.exact and any(isinstance(x, Value) and x.dtype in HALVES for x in leaves(arguments))
        args, kwargs = self._widen(arguments) if narrow else arguments
        result = rule.lower(self, *args, **kwargs)
        if result is NotImplemented or result is None:
            return result
        return self._in_eager_types(result)

    def _in_eager_types(self, result: Any) -> Any:
        fakes = iter(leaves(self._recorded().result))

        def restore(value: Any) -> Any:
            fake = next(fakes, None)
            if isinstance(value, Value) and isinstance(fake, torch.Tensor):
                dtype = from_torch(fake.dtype)
                return self.cast(value, dtype, implicit=dtype in HALVES and value.dtype is DType.float32)
            return value

        return map_aggregate(result, restore)

    def _packed(self, values: Sequence[Value]) -> Any:
        return values[0] if isinstance(self._recorded().result, torch.Tensor) else list(values)

    def _gives_tensors(self) -> bool:
        return all(isinstance(fake, torch.Tensor) for fake in leaves(self._recorded().result))

    def _by_folding(self, op: OpOverload, arguments: Arguments) -> Any:
        operands = tracing.variables(arguments)
        tensors = [x for x in operands if isinstance(x, Value) and x.is_constant]
        if len(tensors) < len(operands) or not self._gives_tensors():
            return NotImplemented

        def run(*values: torch.Tensor) -> Any:
            args, kwargs = tracing.filled(arguments, (value.contiguous() for value in values))
            return op(*args, **kwargs)

        folded = self.fold_call(run, tensors, self.result_types)
        return self._packed(folded) if folded else NotImplemented

    def _by_kernel(self, kernel: Kernel, op: OpOverload, arguments: Arguments, widen: bool) -> Any:
        if not self._gives_tensors():
            return NotImplemented
        types = self.result_types
        if widen:
            if not any(x.dtype in HALVES for x in leaves(arguments) if isinstance(x, Value)):
                return NotImplemented
            arguments = self._widen(arguments)
            types = [TensorType(widened(t.dtype), t.shape) for t in types]
        args, kwargs = arguments
        by_name = {p.name: value for p, value in zip(op._schema.arguments, args, strict=False)} | kwargs
        values = [self._for_kernel(by_name.get(p.name), p.type, types[0].dtype) for p in kernel.parameters]
        return self._in_eager_types(self._packed(self.kernel(kernel, values, types)))

    def _for_kernel(self, value: Any, type: str, dtype: DType) -> Any:
        if type == "Tensor" and not isinstance(value, Value):
            return self.scalar(value, dtype)
        return None if type == "MemoryFormat?" else value

    def _by_decomposition(self, decomposition: Callable[..., Any], arguments: Arguments) -> Any:
        result = self.decomposed(decomposition, *arguments[0], **arguments[1])
        return None if result is None else self._in_eager_types(result)

    def _by_body(self, op: OpOverload, arguments: Arguments) -> Any:
        with custom_bodies.blaming_body(op):
            # Not cached, since a trace remembers the sizes from data that one call has bound.
            results = self._inline(self, custom_bodies.trace_body(op, arguments), tracing.variables(arguments))
            return custom_bodies.as_declared(self, results, self._recorded())


def _sizes(tensor: torch.Tensor) -> list[Any]:
    return [size for size in tensor.shape if isinstance(size, SYMBOLIC)]


def _signature(arguments: Arguments) -> str:
    return repr(map_aggregate(arguments, lambda leaf: repr(leaf.type) if isinstance(leaf, Value) else leaf))


def _shapes(arguments: Arguments) -> tuple[Any, ...]:
    return tuple(x.shape if isinstance(x, Value) else x for x in tracing.variables(arguments))
