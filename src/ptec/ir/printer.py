"""The IR as text."""

from collections.abc import Iterable, Iterator

from ptec.ir.graph import Block, Function, Node, Value


class _Printer:
    def __init__(self) -> None:
        self.names: dict[Value, str] = {}

    def refer(self, values: Iterable[Value]) -> list[str]:
        return [str(v.weight) if v.is_constant else self.names.setdefault(v, f"%{len(self.names)}") for v in values]

    def declare(self, values: Iterable[Value]) -> list[str]:
        return [f"{self.refer([value])[0]}: {value.type}" for value in values]

    def node(self, node: Node, indent: str) -> Iterator[str]:
        results = ", ".join(self.declare(node.outputs) + [str(symbol) for symbol in node.binds])
        attrs = [f"{name}={value}" for name, value in node.attrs._asdict().items() if name != "origins" and value != ()]
        arguments = self.refer(node.inputs) + attrs
        yield f"{indent}{results}{' = ' if results else ''}{node.op}({', '.join(arguments)})"
        for region in node.regions:
            yield f"{indent}  ({', '.join(self.declare(region.parameters))}):"
            yield from self.block(region, indent + "    ")

    def block(self, block: Block, indent: str) -> Iterator[str]:
        for node in (*block, block.end):
            yield from self.node(node, indent)


def show(function: Function) -> str:
    printer = _Printer()
    printer.names |= {i.value: f"%{i.name}" for i in function.inputs if isinstance(i.value, Value)}
    printer.names |= {value: f"%{state.name}" for value, state in function.states.items()}
    header = f"{function.name}({', '.join(printer.declare(function.body.parameters))}):"
    return "\n".join([header, *printer.block(function.body, "  ")])
