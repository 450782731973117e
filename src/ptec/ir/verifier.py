"""What must hold of the IR after every pass."""

from ptec.ir.graph import Block, Function, Node, TensorType, Value
from ptec.ir.printer import show
from ptec.shapes import Expr, same_shape, symbols_in


class InvalidIRError(AssertionError):
    """A fault of the compiler, never of the user."""


def _fault(node: Node, block: Block, values: set[Value], symbols: set[Expr]) -> str | None:
    if node.block is not block:
        return "belongs to another block"
    if any(value not in values and not value.is_constant for value in node.inputs):
        return "uses a value that is not defined before it"
    if any(node not in value.users for value in node.inputs):
        return "is missing from the users of an operand"
    if any(value not in user.inputs for value in node.outputs for user in value.users):
        return "has a stale user"
    if unbound := node.mentions() - symbols:
        return f"uses the unbound symbols {sorted(map(str, unbound))}"
    return _type_fault(node) or (node.op.fault(node) if node.op.fault else None)


def _type_fault(node: Node) -> str | None:
    if not node.op.infer:
        return None
    types = node.op.infer(*node.inputs, **node.attrs._asdict())
    for expected, value in zip([types] if isinstance(types, TensorType) else types, node.outputs, strict=True):
        if expected.dtype != value.dtype or not same_shape(expected.shape, value.shape):
            return f"gives {expected}, not {value.type}"
    return None


def _verify(block: Block, values: set[Value], symbols: set[Expr]) -> None:
    values, symbols = values | set(block.parameters), set(symbols)
    for node in (*block, block.end):
        if fault := _fault(node, block, values, symbols):
            raise InvalidIRError(f"{node.op} {node.origin} {fault}")
        for region in node.regions:
            _verify(region, values, symbols | set(node.binds))
        values.update(node.outputs)
        symbols.update(node.binds)


def verify(function: Function, after: str = "import") -> None:
    try:
        _verify(function.body, set(), set(symbols_in(value.shape for value in function.body.parameters)))
    except InvalidIRError as error:
        raise InvalidIRError(f"After {after}: {error}\n{show(function)}") from None
