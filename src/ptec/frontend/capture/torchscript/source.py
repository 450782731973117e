"""A TorchScript graph as the source of a Python function, with a variable for each of its values."""

import hashlib
import keyword
import linecache
import math
import re
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import PurePath
from typing import Any

import torch

from ptec.frontend.capture.rewriting.running.layout import Unread
from ptec.frontend.capture.torchscript import builtins, fused
from ptec.frontend.capture.torchscript.builtins import IN_ANY_CASE, WITHOUT_KERNEL
from ptec.frontend.origins import is_users

_ENDLESS = 2**63 - 1  # The count of a `while`.
_PLACE = re.compile(r'File "([^"]+)", line (\d+)|^([^\n(]+)\((\d+)\): ', re.MULTILINE)
_CLASSES = {"Tensor": "torch.Tensor", "int": "int | torch.SymInt", "float": "float | torch.SymFloat", "str": "str"}
_HARMLESS_CONTEXTS = ("no_grad", "record_function")
# `torch.jit.trace` does its sums of sizes on tensors. They are done on numbers as well, which keep their bounds.
_ON_SIZES = {
    "aten::add": "{0} + {1} * {2}", "aten::sub": "{0} - {1} * {2}", "aten::rsub": "{1} - {0} * {2}",
    "aten::mul": "{0} * {1}", "aten::floor_divide": "{0} // {1}", "aten::remainder": "{0} % {1}", "aten::neg": "-{0}",
    "aten::div 'floor'": "{0} // {1}", "aten::div 'trunc'": "torch.sym_int({0} / {1})", "prim::NumToTensor": "{0}",
}  # fmt: skip


def _operator(node: Any) -> Any:
    if node.schema() == "(no schema)":
        return None
    namespace, name, overload = re.match(r"(\w+)::(\w+)\.?(\w*)", node.schema()).groups()  # type: ignore[union-attr]
    return getattr(getattr(getattr(torch.ops, namespace), name, None), overload or "default", None)


def _is_written(use: Any) -> bool:
    return "!" in use.user.schema() and use.offset == 0


def _is_unset(value: Any) -> bool:
    """An early exit is a flag, beside values that only one of its sides has."""
    node = value.node()
    if node.kind() == "prim::If":
        return all(_is_unset(list(block.outputs())[value.offset()]) for block in node.blocks())
    return bool(node.kind() == "prim::Uninitialized")


def _counter(loop: Any, body: Any) -> tuple[int, Any] | None:
    """A `for` that may end early is kept as a `while`. This finds which carried value counts, and its limit."""
    test = next(body.outputs()).node()
    if test.kind() != "aten::__and__" or (below := test.inputsAt(0).node()).kind() != "aten::lt":
        return None
    following, limit = below.inputs()
    step = following.node()
    if step.kind() != "aten::add" or step.inputsAt(1).toIValue() != 1 or limit.type().kind() != "IntType":
        return None
    columns = zip(
        list(loop.inputs())[2:], list(body.inputs())[1:], list(body.outputs())[1:], loop.outputs(), strict=True
    )
    for place, (first, current, after, last) in enumerate(columns):
        if (current, after) == (step.inputsAt(0), following) and first.toIValue() == 0 and not last.uses():
            return (place, limit) if _starts_below(loop.inputsAt(1), limit) else None
    return None


def _starts_below(goes: Any, limit: Any) -> bool:
    """Whether a loop is entered only if its limit is above 0."""
    if (known := limit.toIValue()) is not None:
        return bool(known > 0)
    test = goes.node()
    return bool(test.kind() == "aten::gt" and test.inputsAt(0) == limit and test.inputsAt(1).toIValue() == 0)


def _users_place(node: Any) -> str | None:
    text = node.sourceRange()
    places = [(match[1] or match[3], match[2] or match[4]) for match in _PLACE.finditer(text)]
    for file, number in places:
        if is_users(file) and not file.startswith("code/__torch__/torch/"):
            return f"{PurePath(file).name}:{number} {linecache.getline(file, int(number)).strip()}".strip()
    return None


class _Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.scope: dict[str, Any] = {"torch": torch, "math": math, "types": types, "script": builtins, "fused": fused}
        self.names: dict[int, str] = {}
        self._sizes: dict[int, str] = {}  # For an integer, or a tensor that only holds one: the number.
        self._depth, self._place = 1, ""

    def write(self, line: str) -> None:
        self.lines.append("    " * self._depth + line + (f"  # {self._place}" if self._place else ""))

    @contextmanager
    def _under(self, head: str) -> Iterator[None]:
        self.write(f"{head}:")
        count = len(self.lines)
        self._depth += 1
        yield
        if len(self.lines) == count:
            self.write("pass")
        self._depth -= 1

    def name(self, value: Any) -> str:
        return self.names.setdefault(value.unique(), f"_{len(self.names)}")

    def literal(self, constant: Any) -> str:
        if (
            constant is None
            or type(constant) in (bool, int, str)
            or (type(constant) is float and math.isfinite(constant))
        ):
            return f"({constant!r})" if repr(constant).startswith("-") else repr(constant)
        self.scope[name := f"_constant{len(self.scope)}"] = constant
        return f"{name}.copy()" if isinstance(constant, list | dict) else name

    def _assign(self, targets: Iterable[Any], values: Iterable[Any]) -> None:
        given = zip(targets, values, strict=True)
        pairs = [(self.name(target), self.name(value)) for target, value in given if not _is_unset(target)]
        if pairs := [pair for pair in pairs if pair[0] != pair[1]]:
            self.write(" = ".join(map(", ".join, zip(*pairs, strict=True))))

    def block(self, block: Any) -> bool:
        """False if it ends by raising."""
        for node in block.nodes():
            self._place = _users_place(node) or self._place if node.kind() != "prim::Constant" else self._place
            if node.kind() == "prim::RaiseException":
                self.write(f"raise RuntimeError({self.name(node.inputsAt(0))})")
                return False
            self._node(node, list(map(self.name, node.inputs())), list(node.outputs()))
        return True

    def _node(self, node: Any, operands: list[str], results: list[Any]) -> None:
        match node.kind():
            case "prim::Constant":
                self._constant(results[0])
            case "prim::Uninitialized":
                self.names[results[0].unique()] = self.literal(Unread.VALUE)
            case "prim::If":
                self.names.update({x.unique(): self.literal(Unread.VALUE) for x in results if _is_unset(x)})
                for head, block in zip((f"if {operands[0]}", "else"), node.blocks(), strict=True):
                    with self._under(head):
                        if self.block(block):
                            self._assign(results, block.outputs())
            case "prim::Loop":
                self._loop(node, *node.blocks())
            case "prim::SetAttr":
                self.write(f"{_attribute(operands[0], node.s('name'))} = {operands[1]}")
            case "prim::ListUnpack" | "prim::TupleUnpack":
                self.write(f"[{', '.join(map(self.name, results))}] = {operands[0]}")
            case _:
                expression = self._expression(node, operands)
                used = results if any(result.uses() for result in results) else []
                self.write(" = ".join(filter(None, (", ".join(map(self.name, used)), expression))))
                self._follow_size(node, operands)

    def _constant(self, value: Any) -> None:
        constant = value.toIValue()
        self.names[value.unique()] = self.literal(constant)
        if isinstance(constant, torch.Tensor) and constant.dtype is torch.int64 and not constant.dim():
            with torch._subclasses.fake_tensor.unset_fake_temporarily(), torch._C.DisableTorchFunction():
                self._sizes[value.unique()] = self.literal(constant.numpy().item())
        elif isinstance(constant, list | dict):  # One object, whatever is done to it.
            copied = self.names.pop(value.unique())
            self.names[value.unique()] = f"_list{len(self.scope)}"
            self.write(f"{self.name(value)} = {copied}")

    def _loop(self, node: Any, body: Any) -> None:
        count, goes, *first = node.inputs()
        index, *carried = body.inputs()
        goes_on, *following = body.outputs()
        self.names.update({b.unique(): self.name(a) for a, b in zip(carried, node.outputs(), strict=True)})
        self._assign(carried, first)
        is_counted, going = count.toIValue() != _ENDLESS, f"_going{self.name(index)}"
        if not is_counted and (counter := _counter(node, body)):
            place, count = counter
            index, is_counted = carried.pop(place), True
            del following[place]
        may_stop = not is_counted or goes.toIValue() is not True or goes_on.toIValue() is not True
        counts_by_hand = not is_counted and index.uses()
        if may_stop:
            self.write(f"{going} = {self.name(goes)}")
        if counts_by_hand:
            self.write(f"{self.name(index)} = 0")
        with self._under(f"for {self.name(index)} in range({self.name(count)})" if is_counted else f"while {going}"):
            if is_counted and may_stop:
                with self._under(f"if not {going}"):
                    self.write("break")
            if self.block(body):
                if may_stop:
                    self.write(f"{going} = {self.name(goes_on)}")
                self._assign(carried, following)
                if counts_by_hand:
                    self.write(f"{self.name(index)} += 1")

    def _size(self, value: Any) -> str | None:
        return self.name(value) if value.type().kind() == "IntType" else self._sizes.get(value.unique())

    def _follow_size(self, node: Any, operands: list[str]) -> None:
        inputs, kind = list(node.inputs()), node.kind().removesuffix("_")
        if kind == "aten::div" and len(inputs) == 3:
            kind, inputs = f"{kind} {operands[2]}", inputs[:2]
        sizes = list(map(self._size, inputs))
        if inputs and "!" in node.schema():
            self._sizes.pop(inputs[0].unique(), None)
        if kind not in _ON_SIZES or None in sizes or node.output().type().kind() != "TensorType":
            return
        if all(use.user.owningBlock() == node.owningBlock() for use in node.output().uses() if _is_written(use)):
            self._sizes[node.output().unique()] = name = f"_size{self.name(node.output())}"
            self.write(f"{name} = {_ON_SIZES[kind].format(*sizes)}")

    def _expression(self, node: Any, operands: list[str]) -> str:
        listed = ", ".join(operands)
        match node.kind():
            case "prim::GetAttr":
                return _attribute(operands[0], node.s("name"))
            case "prim::CallMethod":
                return f"{operands[0]}.{node.s('name')}({', '.join(operands[1:])})"
            case "prim::TupleConstruct":
                return self._tuple(node.output().type(), operands)
            case "prim::DictConstruct":
                return "{" + ", ".join(map("{}: {}".format, operands[::2], operands[1::2])) + "}"
            case "prim::ConstantChunk":
                return f"{operands[0]}.chunk({node.i('chunks')}, {node.i('dim')})"
            case "prim::PythonOp" if not node.scalar_args():
                return f"{self.literal(getattr(node.pyobj(), 'original_fn', node.pyobj()))}({listed})"
            case "prim::isinstance" if classes := _classes(node):
                return f"isinstance({operands[0]}, {classes}) and not isinstance({operands[0]}, bool)"
            case "prim::Enter" | "prim::Exit" if str(node.inputsAt(0).type()).endswith(_HARMLESS_CONTEXTS):
                return "None"
            case "aten::Int" | "aten::ScalarImplicit" | "aten::IntImplicit" if size := self._size(node.inputsAt(0)):
                return size
        return self._call(node, operands)

    def _tuple(self, kind: Any, operands: list[str]) -> str:
        if named := _named_tuple(str(kind), len(operands)):
            return f"{self.literal(named)}({', '.join(operands)})"
        return f"({''.join(f'{operand}, ' for operand in operands)})"

    def _call(self, node: Any, operands: list[str]) -> str:
        op = _operator(node)
        has_kernel = op is not None and builtins.has_kernel(op)
        overload = op._name if op else node.kind()
        template = IN_ANY_CASE.get(overload)
        if not has_kernel:
            template = template or WITHOUT_KERNEL.get(overload) or WITHOUT_KERNEL.get(node.kind())
        if template:
            return template.format(*operands, all=", ".join(operands), rest=", ".join(operands[1:]))
        # TorchScript would change a copy of a list.
        if op is None or (op._schema.is_mutable and not has_kernel and node.inputsAt(0).type().kind() != "TensorType"):
            return f"script.refuse({node.kind()!r})"
        spelled = []
        for parameter, operand in zip(op._schema.arguments, operands, strict=False):
            if (kind := builtins.coded_kind(parameter)) and operand != "None":
                operand = f"script.decoded({kind!r}, {operand})"
            spelled.append(f"{parameter.name}={operand}" if parameter.kwarg_only else operand)
        return f"torch.ops.{op.namespace}.{op.__name__}({', '.join(spelled + operands[len(spelled) :])})"


def _attribute(holder: str, name: str) -> str:
    """Only a child module, which is never assigned, can have a name such as "0"."""
    return f"{holder}.{name}" if name.isidentifier() and not keyword.iskeyword(name) else f"getattr({holder}, {name!r})"


def _named_tuple(qualified: str, length: int) -> Any:
    """Python cannot ask TorchScript for the names of a tuple's fields, so the class is looked for by its own."""
    *path, name = (part for part in qualified.split(".") if not part.startswith(("__torch__", "___torch_mangle")))
    found = getattr(sys.modules.get(".".join(path) or "__main__"), name, None)
    return found if hasattr(found, "_fields") and len(found._fields) == length else None  # type: ignore[union-attr]


def _classes(node: Any) -> str | None:
    names = re.search(r"types=\[(.*?)\]\]?\(", str(node))[1].split(", ")  # type: ignore[index]
    return " | ".join(map(_CLASSES.__getitem__, names)) if set(names) <= _CLASSES.keys() else None


def translated(scripted: Any, owner: str = "") -> Callable[..., Any]:
    """A ScriptFunction, or a method of the class `owner`. Its source is in `linecache`, where `inspect` finds it."""
    graph, writer = scripted.inlined_graph, _Writer()
    torch._C._jit_pass_inline_fork_wait(graph)
    torch._C._jit_pass_constant_propagation_immutable_types(graph)  # type: ignore[attr-defined]
    torch._C._jit_pass_dce(graph)
    parameters: list[str] = []
    for value, argument in zip(graph.inputs(), scripted.schema.arguments, strict=True):
        name = re.sub(r"\W", "_", argument.name)
        is_taken = name in writer.scope or name in writer.names.values() or not name.isidentifier()
        name = writer.names[value.unique()] = f"{name}_{len(parameters)}" if is_taken else name
        parameters.append(name + (f"={writer.literal(argument.default_value)}" if argument.has_default_value() else ""))
        if argument.type.kind() in ("IntType", "FloatType"):
            writer.write(
                f"{name} = {'script.code_of' if argument.type.kind() == 'IntType' else 'torch.sym_float'}({name})"
            )
    if writer.block(graph):
        writer.write(f"return {', '.join(map(writer.name, graph.outputs()))}")
    name = re.sub(r"\W", "_", scripted.name)
    source = "\n".join([f"def {name}({', '.join(parameters)}):", *writer.lines, ""])
    filename = f"{hashlib.sha256(source.encode()).hexdigest()}/{owner}{owner and '.'}{name}.torchscript"
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    made: dict[str, Any] = {}
    exec(compile(source, filename, "exec"), writer.scope, made)
    return made[name]  # type: ignore[no-any-return]
