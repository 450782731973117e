"""The runtime that a file is compiled for: a release, and perhaps a selective build of it."""

import os
from collections.abc import Iterable

from ptec.errors import PtecError
from ptec.target.kernel import Kernel
from ptec.target.profile import Profile
from ptec.target.selective import parse_operators, read_operators, spelled
from ptec.target.table import RELEASES, find, rows

Operators = Iterable[str] | os.PathLike[str]


def _selection(operators: Operators | None) -> frozenset[str] | None:
    """From names, the text of a list, or the path of one."""
    if operators is None:
        return None
    if isinstance(operators, os.PathLike):
        return read_operators(operators)
    return parse_operators(operators) if isinstance(operators, str) else spelled(map(str, operators))


class Target:
    """The kernels of a release, or only those of them in `operators`. Primitives are always there."""

    def __init__(
        self, release: str = RELEASES[0], operators: Operators | None = None, profile: Profile | None = None
    ) -> None:
        self.profile = profile or Profile()
        self.release = ".".join(str(release).split(".")[:2])
        if self.release not in RELEASES:
            raise PtecError(f"Unknown ExecuTorch release {release!r}. Choose one of {', '.join(RELEASES)}.")
        self.operators = _selection(operators)
        self._selected = {name.lower() for name in self.operators or ()}
        reached = RELEASES[: RELEASES.index(self.release) + 1]
        self._rows = {
            name: row
            for name, row in rows().items()
            if row.since in reached and (row.library == "prim" or self.selects(name))
        }
        self._by_functional = {row.functional: name for name, row in self._rows.items() if row.library == "portable"}

    def __repr__(self) -> str:
        return f"ExecuTorch {self.release}" + ("" if self.operators is None else " (selective build)")

    def selects(self, name: str) -> bool:
        """Whether the build's operator list lets `name` in. It may be a user's own operator."""
        return self.operators is None or name.lower() in self._selected

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        return tuple(filter(None, map(find, self._rows)))

    def kernel(self, name: str) -> Kernel | None:
        return find(name) if name in self._rows else None

    def absence(self, operator: str) -> str:
        """Why there is no kernel for a functional overload."""
        left_out = [name for name, row in rows().items() if row.functional == operator and not self.selects(name)]
        return f"the target has no kernel {left_out[0]}" if left_out else "the runtime has no kernel for it"

    def for_functional(self, operator: str) -> Kernel | None:
        """The portable kernel that computes a functional overload, such as "aten::add.Tensor" or "aten::topk"."""
        name = self._by_functional.get(operator)
        return find(name) if name else None
