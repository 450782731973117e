"""The runtime that a file is compiled for: a release, and perhaps a selective build of it."""

from collections.abc import Iterable

from ptec.errors import PtecError
from ptec.target.kernel import Kernel
from ptec.target.table import RELEASES, find, rows


class Target:
    """The kernels of a release, or only those of them in `operators`. Primitives are always there."""

    def __init__(self, release: str = RELEASES[0], operators: Iterable[str] | None = None) -> None:
        self.release = ".".join(str(release).split(".")[:2])
        if self.release not in RELEASES:
            raise PtecError(f"Unknown ExecuTorch release {release!r}. Choose one of {', '.join(RELEASES)}.")
        self.operators = None if operators is None else frozenset(operators)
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
        return self.operators is None or name in self.operators

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        return tuple(filter(None, map(find, self._rows)))

    def kernel(self, name: str) -> Kernel | None:
        return find(name) if name in self._rows else None

    def for_functional(self, operator: str) -> Kernel | None:
        """The portable kernel that computes a functional overload, such as "aten::add.Tensor" or "aten::topk"."""
        name = self._by_functional.get(operator)
        return find(name) if name else None
