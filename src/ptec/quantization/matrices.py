"""The weights that `auto` may quantize, and where each is used."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ptec import ops
from ptec.dtypes import DType
from ptec.ir import Function, Node, Trait, Value, Yield
from ptec.ir.graph import YIELD
from ptec.ops import Weight
from ptec.quantization.rounding import GROUPS
from ptec.quantization.weights import learned_matrix
from ptec.recipes import Format

_FEWEST_WEIGHTS = 2048  # With fewer, the steps around a quantized layer take the bytes that it saves.
_GROUP_FIELDS = 8  # The bytes that describe groups.
_SPLIT_STEPS = 4096  # The bytes of the steps that join two parts.
_FEWEST_SPLIT_ROWS = 4096
_SPLITS = (16, 8, 4, 3, 2)
_ROW_FORMATS = (Format(4), *(Format(4, group) for group in reversed(GROUPS)), Format(8))

Key = tuple[Any, str]  # Equal for equal weights, in any method and in any import of the model.


@dataclass(eq=False)
class Matrix:
    key: Key
    weight: Weight
    uses: list[Node] = field(default_factory=list)

    @property
    def is_filter(self) -> bool:
        return self.uses[0].op is ops.CONV

    @property
    def is_table(self) -> bool:
        return any(use.op is ops.TAKE for use in self.uses)

    @property
    def rows(self) -> int:
        return self.weight.type.bounds[0]

    @property
    def width(self) -> int:
        return self.weight.type.max_bytes // self.weight.type.dtype.itemsize // self.rows

    @property
    def formats(self) -> list[Format]:
        """Those that XNNPACK has kernels for, the smallest first."""
        if self.is_filter or self.width % 2:
            return [Format(8)]
        fitting = (format for format in _ROW_FORMATS if self.width % (format.group or 1) == 0)
        *narrow, wide = (format for format in fitting if format.group != self.width)
        is_long = self.rows >= _FEWEST_SPLIT_ROWS and (self.is_table or is_head(self))
        return [*narrow, *(narrow[-1]._replace(wide_rows=self.rows // n) for n in _SPLITS if is_long), wide]

    def size(self, format: Format | None) -> int:
        """In bytes. None is float32."""
        if format is None:
            return 4 * self.rows * self.width
        rows, wide = self.rows - format.wide_rows, format.wide_rows * (self.width + 4)
        scales = rows * 2 * self.width // format.group + _GROUP_FIELDS if format.group else rows * 4
        return rows * self.width * format.bits // 8 + scales + (wide and wide + _SPLIT_STEPS * len(self.uses))

    def tensor(self) -> Tensor:
        return self.weight.tensor().float()


Group = tuple[Matrix, ...]  # Those that read one input, and so share its mixing.


def _weight_of(node: Node) -> Value | None:
    conv = node.matching(ops.CONV)
    if not conv or conv.attrs.groups != 1 or node.output.dtype is not DType.float32:
        return learned_matrix(node)
    weight = node.inputs[1]
    return weight if weight.is_constant and weight.weight.is_learned else None


def uses(function: Function) -> Iterator[tuple[Node, Weight, Key]]:
    for node in list(function.body.walk()):
        if (value := _weight_of(node)) and value.type.max_bytes >= _FEWEST_WEIGHTS * value.dtype.itemsize:
            yield node, value.weight, (value.type, value.weight.data.digest)


def grouped(functions: Iterable[Function]) -> list[Group]:
    """In the order of their first use. A weight that is not finite is left out."""
    matrices: dict[Key, Matrix] = {}
    for function in functions:
        for node, weight, key in uses(function):
            matrices.setdefault(key, Matrix(key, weight)).uses.append(node)
    finite = [matrix for matrix in matrices.values() if all(x.isfinite() for x in matrix.weight.tensor().aminmax())]
    groups: dict[Matrix, Group] = {matrix: (matrix,) for matrix in finite}
    readers: dict[Value, Matrix] = {}
    for matrix in finite:
        for use in (use for use in matrix.uses if use.op is ops.LINEAR):
            other = readers.setdefault(use.inputs[0], matrix)
            if groups[other] is not groups[matrix]:
                groups |= dict.fromkeys(merged := groups[other] + groups[matrix], merged)
    return list(dict.fromkeys(groups.values()))


def _follows_a_layer(value: Value) -> bool:
    pending, seen = [value], {value}
    while pending:
        if node := pending.pop().node:
            if _weight_of(node) and node.op is not ops.TAKE:
                return True
            pending += (fresh := [x for x in node.reads() if x not in seen])
            seen.update(fresh)
    return False


def is_head(matrix: Matrix) -> bool:
    """Whether a result of its layer is returned, perhaps masked or scaled, but not joined with another layer's."""
    pending = [use.output for use in matrix.uses if use.op is ops.LINEAR]
    seen = set(pending)
    while pending:
        for user in pending.pop().users:
            if user.op is YIELD and user.attrs != Yield():  # A region's results have no list of scalars.
                return True
            is_light = user.op in (ops.RESHAPE, ops.PAD, ops.SOFTMAX) or Trait.ELEMENTWISE in user.op.traits
            if not is_light or user.output in seen:
                continue
            if not any(_follows_a_layer(x) for x in user.inputs if x not in seen):
                pending.append(user.output)
                seen.add(user.output)
    return False
