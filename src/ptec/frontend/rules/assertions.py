"""The conditions that PyTorch's checks of tensors are made of, as in `torch._check_tensor_all`."""

from ptec import ops
from ptec.frontend.importer.calls import Importer
from ptec.frontend.importer.registry import rule
from ptec.ir import Value


@rule("_is_any_true", exact=True)
def is_any_true(b: Importer, mask: Value) -> Value:
    return b.aten("any", mask)  # type: ignore[no-any-return]


@rule("_is_all_true", exact=True)
def is_all_true(b: Importer, mask: Value) -> Value:
    return b.elementwise(ops.NOT, is_any_true(b, b.elementwise(ops.NOT, mask)))
