"""Comparing a model with its exported graph, by running both at given sizes."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from enum import Enum, auto
from functools import partial
from itertools import pairwise
from typing import Any

import sympy
import torch
from torch import fx
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.export._tree_utils import reorder_kwargs
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree

from ptec.frontend.capture.patches.assignments import plain_attributes
from ptec.frontend.capture.patches.size_tests import Point
from ptec.frontend.capture.undoing import keeping_buffers, undoing
from ptec.frontend.checks import sort_checks
from ptec.frontend.graphs import all_nodes, input_nodes, map_sizes, mutates
from ptec.frontend.origins import is_users
from ptec.frontend.squeezes import is_squeeze, named_sizes

_RANDOM = torch.Tag.nondeterministic_seeded


class Verdict(Enum):
    SAME = auto()
    DIFFERENT = auto()
    REJECTED = auto()  # The model's own code raises an error, and the graph does not.
    INVALID = auto()  # Eager fails in some other way.


def _random(x: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    return torch.randn(x.shape, generator=generator).to(x.dtype) if x.is_floating_point() else x


def _random_and_positive(x: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    if x.is_floating_point():
        return (0.1 + 0.8 * torch.rand(x.shape, generator=generator)).to(x.dtype)
    most = max(int(x.long().max()), 1) if x.numel() else 1
    return torch.randint(most + 1, x.shape, generator=generator).to(x.dtype)


def _with_ones(x: torch.Tensor, _: torch.Generator) -> torch.Tensor:
    return x if x.is_floating_point() else torch.ones_like(x)


def _large(x: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    return _random(x, generator) * 100 if x.is_floating_point() else x


# An example of zeros or ones would hide most differences, and its integers may be lengths that no longer fit.
_FILLINGS = (_random, _random_and_positive, _with_ones, _large)


def _agree(ours: Any, theirs: Any) -> bool:
    if not isinstance(ours, torch.Tensor) or not isinstance(theirs, torch.Tensor):
        return type(ours) is type(theirs) and bool(ours == theirs)
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return False
    if not theirs.numel() or not (theirs.is_floating_point() or theirs.is_complex()):
        return torch.equal(ours, theirs)
    scale = float(theirs.abs().nan_to_num(0, 0, 0).max())
    share = max(1e-4, 8 * torch.finfo(theirs.dtype).eps)
    return torch.allclose(ours, theirs, rtol=0, atol=share * scale + 1e-6, equal_nan=True)


def _is_models_own(error: Exception) -> bool:
    innermost = traceback.extract_tb(error.__traceback__)[-1]
    return is_users(innermost.filename) or innermost.name in ("_check_with", "_assert")


def _copied(tree: Any) -> list[Any]:
    return [x.clone() if isinstance(x, torch.Tensor) else x for x in pytree.tree_leaves(tree)]


class _AsImported(fx.Interpreter):
    """Leaves out the checks that the file will not make, keeps the axes that it will keep, and has no negative size."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self._added = sort_checks(module.graph)[1]
        self.extra_traceback = False

    def fetch_attr(self, target: str) -> Any:
        found = super().fetch_attr(target)
        is_body = isinstance(found, fx.GraphModule) and target.startswith("python_body")
        return partial(_AsImported(found).run, enable_io_processing=False) if is_body else found

    def fetch_args_kwargs_from_env(self, n: fx.Node) -> Any:
        def at_least_zero(size: Any) -> Any:
            is_computed = isinstance(size, fx.Node) and isinstance(self.env[size], int)
            return max(self.env[size], 0) if is_computed else size

        args = map_sizes(n.target, n.args, at_least_zero) if isinstance(n.target, OpOverload) else n.args
        return self.map_nodes_to_values(args, n), self.map_nodes_to_values(n.kwargs, n)

    def run_node(self, n: fx.Node) -> Any:
        if is_squeeze(n) and not n.target._schema.is_mutable:  # type: ignore[union-attr]
            fixed = [axis for axis, size in named_sizes(n).items() if isinstance(size, int)]
            return self.env[n.all_input_nodes[0]].squeeze(fixed)
        return None if n in self._added else super().run_node(n)


class Trials:
    def __init__(self, model: torch.nn.Module, program: ExportedProgram, args: Any, kwargs: Any) -> None:
        self._model, self._program = model, program
        self._examples, self._tree = pytree.tree_flatten(
            (args, reorder_kwargs(kwargs or {}, program.call_spec.in_spec))
        )
        self._fakes = [n.meta.get("val") for spec, n in input_nodes(program) if spec.kind is InputKind.USER_INPUT]
        self._stored = {**program.constants, **program.state_dict}
        read = {spec.target for spec, node in input_nodes(program) if node.users}
        self._buffers = [name for name, _ in model.named_buffers() if name in read]
        self._verdicts: dict[tuple[int, ...], Verdict] = {}

    def verdict(self, point: Point, thorough: bool) -> Verdict:
        """Unless `thorough`, the first data that eager accepts decides, and buffers are not compared."""
        if (key := (*point.values(), thorough)) not in self._verdicts:
            self._verdicts[key] = self._judge(point, thorough)
        return self._verdicts[key]

    def _judge(self, point: Point, thorough: bool) -> Verdict:
        if not all(x.is_cpu for x in self._examples if isinstance(x, torch.Tensor)):
            return Verdict.INVALID
        verdicts = set()
        for filling in _FILLINGS:
            verdicts.add(self._try(self._inputs(point, filling), self._buffers if thorough else []))
            if Verdict.DIFFERENT in verdicts or (Verdict.SAME in verdicts and not thorough):
                break
        return next(v for v in (Verdict.DIFFERENT, Verdict.SAME, Verdict.REJECTED, Verdict.INVALID) if v in verdicts)

    def agree_on(self, example: Point) -> bool:
        """If not, as for a model without data or one that asks whether it is being exported, no verdict counts."""
        return self.verdict(example, thorough=False) is Verdict.SAME

    def on_the_example(self) -> Verdict:
        """INVALID also for a model that draws random numbers, since its graph may draw them in another order."""
        if not all(x.is_cpu for x in self._examples if isinstance(x, torch.Tensor)):
            return Verdict.INVALID
        is_random = any(_RANDOM in getattr(node.target, "tags", ()) for node in all_nodes(self._program.graph_module))
        return Verdict.INVALID if is_random else self._try(self._examples, self._buffers)

    def call_model(self, watching: AbstractContextManager[None]) -> None:
        """On the example, only to be watched."""
        args, kwargs = pytree.tree_unflatten(_copied(self._examples), self._tree)
        with suppress(Exception), undoing(self._model), watching:  # The model's own code runs here.
            self._model(*args, **kwargs)

    def may_remember(self) -> bool:
        """Whether a call shows a trace of earlier ones in plain attributes, or leaves other numbers there than they."""
        generator = torch.Generator().manual_seed(0)
        calls = [
            [fill(x, generator) if isinstance(x, torch.Tensor) else x for x in self._examples] for fill in _FILLINGS
        ]
        for earlier, call in pairwise([self._examples, *calls, self._examples]):
            with suppress(Exception):  # The model's own code runs here, and may reject made-up data.
                fresh = self._after([], call)
                try:
                    later = self._after([earlier], call)
                except Exception:
                    return True
                if len(fresh) != len(later) or not all(map(_agree, fresh, later)):
                    return True
        return False

    def _after(self, earlier: list[list[Any]], call: list[Any]) -> list[Any]:
        """The outputs of `call`, and the numbers that it leaves in attributes. Buffers are as on a first call."""
        with undoing(self._model):
            for inputs in (*earlier, call):
                args, kwargs = pytree.tree_unflatten(_copied(inputs), self._tree)
                with keeping_buffers(self._model), torch.random.fork_rng(devices=[]):
                    outputs = _copied(self._model(*args, **kwargs))
            held = [leaf for leaves in plain_attributes(self._model).values() for leaf in leaves]
            return [*outputs, len(held), *(leaf for leaf in held if isinstance(leaf, int | float))]

    def _inputs(self, point: Point, filling: Callable[[torch.Tensor, torch.Generator], torch.Tensor]) -> list[Any]:
        generator = torch.Generator().manual_seed(0)
        values = {symbol: sympy.Integer(value) for symbol, value in point.items()}

        def made(example: Any, fake: Any) -> Any:
            if not isinstance(example, torch.Tensor):
                return example
            shape = [n if isinstance(n, int) else int(n.node.expr.xreplace(values)) for n in fake.shape]
            return filling(example.detach()[tuple(map(slice, shape))], generator)

        return list(map(made, self._examples, self._fakes))

    def _try(self, inputs: list[Any], buffers: list[str]) -> Verdict:
        wanted = None
        try:
            wanted = self._eager(_copied(inputs), buffers)
        except Exception as error:  # The model's own code runs here, and may raise anything.
            if not _is_models_own(error):
                return Verdict.INVALID
        try:
            got = self._graph(_copied(inputs), buffers)
        except TimeoutError:
            return Verdict.INVALID
        except Exception:
            return Verdict.INVALID if wanted is None else Verdict.DIFFERENT
        if wanted is None:
            return Verdict.REJECTED
        return Verdict.SAME if len(got) == len(wanted) and all(map(_agree, got, wanted)) else Verdict.DIFFERENT

    @contextmanager
    def _undoing(self, buffers: list[str]) -> Iterator[None]:
        """State that is still all zeros would hide whether a path reads it."""
        with undoing(self._model):
            generator = torch.Generator().manual_seed(0)
            for buffer in map(self._model.get_buffer, buffers if mutates(self._program.graph_module) else ()):
                if buffer.is_floating_point() and not buffer.any():
                    buffer.copy_(_random_and_positive(buffer, generator))
            yield

    def _eager(self, inputs: list[Any], buffers: list[str]) -> list[Any]:
        args, kwargs = pytree.tree_unflatten(inputs, self._tree)
        with self._undoing(buffers):
            outputs = self._model(*args, **kwargs)
            return _copied((outputs, inputs, list(map(self._model.get_buffer, buffers))))

    def _graph(self, inputs: list[Any], buffers: list[str]) -> list[Any]:
        given = iter(inputs)
        specs = self._program.graph_signature.input_specs
        operands = [next(given) if s.kind is InputKind.USER_INPUT else self._stored[s.target or ""] for s in specs]
        interpreter = _AsImported(self._program.graph_module)
        with self._undoing(buffers):
            outputs = interpreter.run(*operands, enable_io_processing=False)
            return _copied((outputs, inputs, [self._stored[name] for name in buffers]))
