"""What to tell the user where a file's state may not be shared as they expect."""

from collections import defaultdict
from collections.abc import Iterable
from enum import Enum
from typing import NamedTuple

from ptec.frontend.messages import listed, warn

SAY_WHICH = "Export all methods with ptec.export in one process, which records whose buffer each is."


class Kind(Enum):
    JOINED_UNKNOWN = (
        "The methods {methods} are taken to share {names} by name, since nothing tells whether that is one buffer. "
        f"If it is not, rename one. {SAY_WHICH}"
    )
    APART_UNKNOWN = (
        f"The methods {{methods}} keep {{names}} apart, but nothing tells whether those were one buffer. {SAY_WHICH}"
    )
    JOINED_DISTINCT = (
        "The methods {methods} have {names} from different modules, but are taken to share it, since one of them only "
        "reads or only overwrites it. If the buffers are unrelated, rename one. If not, export both from one module."
    )
    APART_DISTINCT = (
        "The methods {methods} have {names} from different modules, so each has a state of its own, as in eager. "
        "To share it, export both from one module. If the buffers are unrelated, rename one."
    )
    OVERLAPPING = (
        "The methods {methods} have different views of one tensor in {names}, and the file keeps those apart. "
        "To share them, register the whole tensor in both, and take the view in forward."
    )
    SOMETIMES_TIED = (
        "The tensors {names} share memory for only some of the time, and the method {place} changes one in place. "
        "Eager may then change both, but the file keeps them apart. Give each its own with .clone()."
    )
    TIED_BY_EXPORT = (
        "The buffers {names} are one tensor, and the method {place} assigns one. PyTorch's export cannot tell them "
        "apart, so in the file that changes both. Use ptec.export, or give each its own with .clone()."
    )


class Doubt(NamedTuple):
    kind: Kind
    names: tuple[str, ...]
    methods: tuple[str, ...]
    place: str = ""  # A method, and its line.


def warn_of(doubts: Iterable[Doubt]) -> None:
    """Once for each kind, since a model has the same doubt in every layer."""
    by_kind = defaultdict(list)
    for doubt in doubts:
        by_kind[doubt.kind].append(doubt)
    for kind, alike in by_kind.items():
        names = listed(dict.fromkeys(name for doubt in alike for name in doubt.names))
        methods = listed(dict.fromkeys(method for doubt in alike for method in doubt.methods))
        warn(kind.value.format(names=names, methods=methods, place=alike[0].place))
