"""Reads `kernels.txt`. A line is parsed only when its kernel is asked for."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

from ptec.dtypes import FLOATS, HALVES, INTEGERS, DType
from ptec.target.kernel import Kernel, Parameter
from ptec.target.limits import LIMITS
from ptec.target.names import matches

RELEASES = ("1.4", "1.5", "1.6")

_COMPLEX = frozenset({DType.complex64, DType.complex128})
_GROUPS = {
    "narrow": HALVES | {DType.float32},
    "wide": FLOATS - HALVES,
    "float": FLOATS,
    "index": frozenset({DType.int32, DType.int64}),
    "int": INTEGERS,
    "real": FLOATS | INTEGERS,
    "all": FLOATS | INTEGERS | {DType.bool},
    "complex": _COMPLEX,
    "any": FLOATS | INTEGERS | {DType.bool} | _COMPLEX,
}


class Row(NamedTuple):
    library: str
    since: str
    signature: str
    functional: str
    dtypes: str
    flags: str


@cache
def rows() -> dict[str, Row]:
    """The table's lines by kernel name."""
    found = {}
    library = since = ""
    for line in Path(__file__).with_name("kernels.txt").read_text(encoding="utf-8").splitlines():
        if line.startswith("["):
            library, _, since = line.strip("[]").partition(" ")
        elif line and not line.startswith("#"):
            name, _, rest = line.partition("(")
            found[name] = Row(
                library, since or RELEASES[0], *("" if cell == "-" else cell for cell in rest.split(" | "))
            )
    return found


@cache
def find(name: str) -> Kernel | None:
    """The kernel registered under `name` in any release and library."""
    row = rows().get(name)
    if row is None:
        return None
    parameters, _, outs = row.signature.partition(")")
    return Kernel(
        name=name,
        parameters=_parameters(parameters),
        outs=_parameters(outs.removeprefix(" -> ")),
        library=row.library,
        since=row.since,
        functional=row.functional or None,
        dtypes={key: _dtypes(text) for key, _, text in (item.rpartition("=") for item in row.dtypes.split())},
        limits=tuple(limit for limit in LIMITS if matches(name, limit.kernels)),
        **dict.fromkeys(row.flags.split(), True),
    )


def _parameters(text: str) -> tuple[Parameter, ...]:
    return tuple(Parameter(*reversed(item.split())) for item in text.split(", ") if item)


def _dtypes(text: str) -> frozenset[DType]:
    return frozenset(dtype for name in text.split("+") for dtype in _GROUPS.get(name) or [DType[name]])
