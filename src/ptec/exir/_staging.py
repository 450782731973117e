"""A method between `to_edge` and `to_executorch`. Stock's edge dialect is made only once something asks for it."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.export import ExportedProgram

from ptec import vendors
from ptec.errors import PtecError, PtecWarning
from ptec.exir._config import EdgeCompileConfig
from ptec.frontend.graphs import all_nodes
from ptec.vendors import stock
from ptec.vendors.edge import is_edge


def _fingerprint(program: ExportedProgram) -> object:
    """Changes when the program is edited in place."""
    stored = {**program.state_dict, **program.constants}
    tensors = [
        (name, x.data_ptr(), x.is_inference() or x._version)
        for name, x in stored.items()
        if isinstance(x, torch.Tensor)
    ]
    nodes = [(node.format_node(), id(node.meta.get("val"))) for node in all_nodes(program.graph_module)]
    return nodes, tensors, str(program.graph_signature)


@dataclass
class Staged:
    source: ExportedProgram
    config: EdgeCompileConfig
    announced: tuple[Any, ...] = ()  # The partitioners that may keep operators from being decomposed.
    xnnpack: tuple[Any, ...] = ()  # Stock's XNNPACK partitioners, for which our backend is to stand in.
    _edge: ExportedProgram | None = None
    _as_made: object = None  # The fingerprint of `_edge`, for as long as no pass or partitioner has had it.

    def edge(self) -> ExportedProgram:
        if self._edge is None:
            options = self.config.preserve_ops, self.config._skip_dim_order
            self._edge = self.source if is_edge(self.source) else stock.to_edge(self.source, self.announced, *options)
            self._as_made = _fingerprint(self._edge)
        return self._edge

    def shown(self) -> ExportedProgram:
        """Looking at a program must not fail where compiling it would not."""
        try:
            return self.edge()
        except PtecError as error:
            warnings.warn(f"This is the program as exported, not in edge dialect. {error}", PtecWarning, stacklevel=3)
            return self.source

    def becomes(self, edge: ExportedProgram) -> Staged:
        return replace(self, _edge=edge, _as_made=None)

    def transformed(self, passes: Any) -> Staged:
        return self.becomes(stock.transform(self.edge(), passes)) if passes != [] else self

    def latest(self) -> ExportedProgram:
        """The export itself compiles best, so an edge program that was only looked at is passed over."""
        if self._edge is None or (self._as_made is not None and self._as_made == _fingerprint(self._edge)):
            return self.source
        return self._edge

    def importable(self) -> ExportedProgram:
        latest = self.latest()
        return vendors.importable(latest, None if latest is self.source else self.source)


def delegated(methods: dict[str, Staged], partitioners: dict[str, Any]) -> dict[str, Staged]:
    """Our backend runs last, so stock must run its own XNNPACK partitioner where another vendor's comes after it."""
    methods, queues = dict(methods), {}
    for name, partitioner in partitioners.items():
        theirs, ours = vendors.split([*methods[name].xnnpack, partitioner])
        methods[name], queues[name] = replace(methods[name], xnnpack=tuple(ours)), theirs
    # From the ends of the queues, so that the new partitioner sees all of its methods at once.
    for place in range(-max(map(len, queues.values()), default=0), 0):
        step = {name: queue[place] for name, queue in queues.items() if len(queue) >= -place}
        lowered = stock.to_backend({name: methods[name].edge() for name in step}, step)
        methods |= {name: methods[name].becomes(lowered[name]) for name in step}
    return methods


class Manager:
    """What stock's two program managers have in common."""

    def __init__(self, methods: dict[str, Staged], constant_methods: dict[str, Any]) -> None:
        self._methods = methods
        self._config_methods = constant_methods  # Stock's passes for quantized inputs add to this, by this name.

    @property
    def methods(self) -> set[str]:
        return set(self._methods)

    @property
    def config_methods(self) -> set[str]:
        return set(self._config_methods)

    def exported_program(self, method_name: str = "forward") -> ExportedProgram:
        """The method in stock's edge dialect, with other vendors' delegates, and before ptec's XNNPACK backend."""
        if method_name not in self._methods:
            raise _NoMethodError(f"There is no method {method_name!r}, only {', '.join(self._methods)}.")
        return self._methods[method_name].shown()


class _NoMethodError(PtecError, KeyError):
    """Stock raises a KeyError."""

    __str__ = PtecError.__str__
