"""Importing a call of a delegate that stock has preprocessed."""

import hashlib
import operator
from functools import partial
from typing import Any

import torch
from torch import fx
from torch.export.graph_signature import OutputKind
from torch.utils._pytree import tree_leaves

from ptec import ops
from ptec.errors import UnsupportedError
from ptec.frontend.importer.walker import Walker, fresh, higher_order, read
from ptec.frontend.symbolic import SYMBOLIC
from ptec.ir import DimOrder, TensorType, Value
from ptec.ops.calls import Operand, Payload, fill_operands, take_operands
from ptec.pte.model import Data, Delegate
from ptec.pte.segments import ALIGNMENT
from ptec.shapes import Expr

CALL_DELEGATE = "executorch_call_delegate"


def dim_order(fake: torch.Tensor) -> DimOrder:
    """How the tensor lies in memory at the example's sizes."""
    sizes, strides = ([n if isinstance(n, int) else n.node.hint for n in ns] for ns in (fake.shape, fake.stride()))
    if None in (*sizes, *strides):
        return None
    example = torch.empty_strided(sizes, strides, device="meta")
    is_channels_last = fake.ndim in (4, 5) and example.movedim(1, -1).is_contiguous() and not example.is_contiguous()
    return (0, *range(2, fake.ndim), 1) if is_channels_last else None


def _data(contents: Any) -> Data:
    stored = bytes(contents)
    return Data(len(stored), hashlib.sha256(stored).hexdigest(), lambda: stored)


def _payload(module: Any) -> Payload:
    specs = tuple((spec.key, bytes(spec.value)) for spec in module.compile_specs)
    if (device := dict(specs).get("target_device", b"cpu")).lower().partition(b":")[0] != b"cpu":
        raise UnsupportedError(
            f"{module.backend_id} needs its tensors on {device.decode()}; only CPU memory is planned"
        )
    named_data = {}
    if store := module.named_data_store_output:
        for key, entry in (item for file in (store.pte_data, *store.external_data.values()) for item in file.items()):
            if ALIGNMENT % entry.alignment:
                raise UnsupportedError(f"{module.backend_id} needs data aligned to over {ALIGNMENT} bytes")
            named_data[key] = _data(store.buffers[entry.buffer_index])
    return Payload(Delegate(module.backend_id, _data(module.processed_bytes), specs), named_data)


def _results(module: Any, call: fx.Node) -> Any:
    """Stock also lists the new values of the buffers that the delegate keeps, though the call does not return them."""
    listed, specs = call.meta["val"], module.original_module.graph_signature.output_specs
    if not isinstance(listed, list | tuple) or len(listed) != len(specs):
        return listed
    return [fake for fake, spec in zip(listed, specs, strict=True) if spec.kind is not OutputKind.BUFFER_MUTATION]


def _described(fake: Any) -> str:
    if isinstance(fake, torch.Tensor):
        return f"{str(fake.dtype).removeprefix('torch.')}{list(fake.shape)}"
    return "a scalar"


def _mismatch(module: Any, call: fx.Node, results: Any) -> str | None:
    """How the delegate's results differ from its partition's, or from what the program reads of them."""
    given = list(map(_described, tree_leaves(results)))
    specs = module.original_module.graph_signature.output_specs
    count = sum(spec.kind is not OutputKind.BUFFER_MUTATION for spec in specs)
    if len(given) != count:
        return f"has {count} outputs, but its call lists {len(given)}"
    for user in call.users:
        if user.target is operator.getitem and "val" in user.meta:
            place: Any = user.args[1]
            wanted = _described(user.meta["val"])
            found = given[place] if place < count else "nothing"
            if found != wanted:
                return f"gives {found} as output {place}, where the program reads {wanted}"
    return None


class Lowered(torch.nn.Module):
    """Stock's lowered module, with the types that one call of it was traced with."""

    def __init__(self, module: Any, call: fx.Node) -> None:
        super().__init__()
        self.payload = partial(_payload, module)  # Made on import, where a refusal is told with its line.
        fakes = [getattr(argument, "meta", {}).get("val") for argument in call.args[1:]]
        self.operands = [fake for fake in tree_leaves(fakes) if isinstance(fake, torch.Tensor)]
        self.results = _results(module, call)
        self.backend, self.mismatch = module.backend_id, _mismatch(module, call, self.results)


def _bind_unknowns(walker: Walker, fakes: list[Any]) -> tuple[Expr, ...]:
    """Symbols for the sizes and scalars that the delegate finds in the data."""
    symbols, bound = walker.symbols, []
    scalars = [fake.shape if isinstance(fake, torch.Tensor) else [fake] for fake in fakes]
    for scalar in (n for group in scalars for n in group if isinstance(n, SYMBOLIC)):
        unknown = scalar.node.expr
        if unknown.is_Symbol and not symbols.knows(unknown):
            symbols.known[unknown] = walker.b.new_symbol("u", *symbols.checked_range(unknown), scalar.node.pytype)
            bound.append(symbols.known[unknown])
    return tuple(bound)


def _stored_type(type: TensorType, order: DimOrder) -> TensorType:
    return TensorType(type.dtype, tuple(type.shape[axis] for axis in order)) if order else type


@higher_order(CALL_DELEGATE)
def _call_delegate(walker: Walker, lowered: Lowered, *given: Any) -> Any:
    """The blob was made for the layouts that stock traced, so tensors cross in those."""
    if lowered.mismatch:
        raise UnsupportedError(f"A delegate of {lowered.backend} {lowered.mismatch}, so stock has lowered it wrongly")
    b, symbols = walker.b, walker.symbols
    operands: list[Value] = []
    arguments = take_operands(read(given), operands)
    input_orders = tuple(map(dim_order, lowered.operands))
    operands = [b.permute(x, order) if order else x for x, order in zip(operands, input_orders, strict=True)]

    fakes = tree_leaves(lowered.results)
    binds = _bind_unknowns(walker, fakes)
    tensors = [fake for fake in fakes if isinstance(fake, torch.Tensor)]
    output_orders = tuple(map(dim_order, tensors))
    types = list(map(_stored_type, map(symbols.type_of, tensors), output_orders))
    places = map(Operand, range(len(tensors)))
    results = tuple(next(places) if isinstance(fake, torch.Tensor) else symbols.convert(fake) for fake in fakes)

    orders = {"input_orders": input_orders, "output_orders": output_orders}
    node = b.insert(
        ops.DELEGATE, operands, types, payload=lowered.payload(), arguments=arguments, results=results, **orders
    )
    node.binds = binds
    outputs = [b.permute(x, ops.inverse(o)) if o else x for x, o in zip(node.outputs, output_orders, strict=True)]
    values = fresh(list(fill_operands(results, outputs)))
    return values if isinstance(lowered.results, list | tuple) else values[0]
