"""From what the user gives as `calibration` to calls of the model's methods."""

import math
import os
import random
import tempfile
import warnings
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ptec import files, ops, shapes
from ptec.api.model import Model, Sample, Samples, Trial
from ptec.errors import BadFileError, PtecError, PtecWarning
from ptec.ir import Function, Input, Value
from ptec.ops.weight import on_threads
from ptec.pte.text import count_text
from ptec.quantization.tape import Call, Calls
from ptec.runtime.inputs import type_text

Calibration = files.StrPath | Iterable[Any]

_MOST_SAMPLES = 160
_HELD_OUT_SHARE = 5  # One sample in so many.
_PIECES_OF_A_LONE_BATCH = 10


def _tensor_inputs(function: Function) -> list[Input]:
    return [entry for entry in function.inputs if isinstance(entry.value, Value)]


def _wanted(function: Function) -> str:
    entries = ((x.name, x.value, x.shape) for x in _tensor_inputs(function))
    return ", ".join(f"{name}: {x.type._replace(shape=shape)}" for name, x, shape in entries if isinstance(x, Value))


def _text_of(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise BadFileError(f"Cannot read {path} as text to calibrate on. Give a text file in UTF-8.") from error


def _files_in(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise BadFileError(f"Cannot read {path} to calibrate on: it is {files.describe(path)}.")
    inside = (x for x in sorted(path.rglob("*")) if not any(part[0] == "." for part in x.relative_to(path).parts))
    if not (found := [x for x in inside if x.is_file()]):
        raise BadFileError(f"Cannot calibrate on {path}: the folder has no files.")
    return found


def _arrays(path: Path) -> Any:
    try:
        with np.load(path, allow_pickle=False) as archive:
            arrays = {key: x.astype(x.dtype.newbyteorder("="), copy=False) for key, x in archive.items()}
    except (OSError, ValueError, TypeError, AttributeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise BadFileError(f"Cannot read {path} as arrays of numbers. Write it with numpy.savez.") from error
    return tuple(arrays.values()) if all(key.startswith("arr_") for key in arrays) else arrays


def _shuffled(items: Iterable[Any]) -> list[Any]:
    listed = list(items)
    random.Random(0).shuffle(listed)
    return listed


class _Reader:
    def __init__(self, model: Model, functions: Sequence[Function]) -> None:
        self._model = model
        self._functions = {function.name: function for function in functions}
        self._has_state = any(function.states for function in functions)

    def _leaves(self, function: Function, given: Any) -> list[Any]:
        """The tensors, in the order of the method's inputs."""
        names = [entry.name for entry in _tensor_inputs(function)]
        if isinstance(given, Mapping) and set(names) <= given.keys():
            return [given[name] for name in names]
        positional, named = self._model.methods[function.name].call_spec.in_spec.children()
        specs = [*positional.children(), *named.children()]
        arguments = given if isinstance(given, tuple | list) else [given]
        try:
            leaves = [x for spec, part in zip(specs, arguments, strict=True) for x in spec.flatten_up_to(part)]
        except ValueError:
            leaves = []
        if not leaves or not all(map(pytree.tree_is_leaf, leaves)):
            if any(isinstance(part, Mapping) and len(part) > 1 for part in arguments):
                raise PtecError(
                    f"A sample's keys are not the inputs of {function.name}, which are {_wanted(function)}."
                )
            leaves = pytree.tree_leaves(arguments)
        return [leaf for leaf in leaves if isinstance(leaf, Tensor | np.ndarray)]

    def _converted(self, function: Function, given: Any) -> list[Tensor]:
        leaves, entries = self._leaves(function, given), _tensor_inputs(function)
        if len(leaves) != len(entries):
            raise PtecError(
                f"A sample has {count_text(len(leaves), 'tensor')}, but {function.name} takes {_wanted(function)}."
            )
        tensors = []
        for leaf, entry in zip(leaves, entries, strict=True):
            assert isinstance(entry.value, Value)
            dtype = ops.to_torch(entry.value.dtype)
            try:
                tensor = (
                    leaf.detach().cpu().to_dense() if isinstance(leaf, Tensor) else torch.from_numpy(np.array(leaf))
                )
            except (TypeError, ValueError) as error:
                raise PtecError(f"A sample's {entry.name} does not hold numbers that PyTorch can read.") from error
            if tensor.is_floating_point() != dtype.is_floating_point:
                raise PtecError(
                    f"A sample's {entry.name} is {type_text(tensor)}, but {function.name} takes {_wanted(function)}."
                )
            if tensor.isnan().any():
                raise PtecError(f"A sample's {entry.name} holds a NaN. Calibrate on real inputs.")
            tensors.append(tensor.to(dtype, copy=True))  # A loader may fill the same tensor again.
            if tensors[-1].isinf().sum() > tensor.isinf().sum():
                raise PtecError(f"A sample's {entry.name} holds a number too large for {entry.value.dtype.name}.")
        return tensors

    def _trials(self, function: Function, given: Any, is_alone: bool = False) -> list[Trial]:
        """One call, or several for a stack of inputs or a batch that is too large."""
        tensors, entries = self._converted(function, given), _tensor_inputs(function)
        pieces = [tensors]
        if len({x.shape[:1] for x in tensors}) == 1 and tensors[0].ndim:
            if all(x.ndim == len(entry.shape) + 1 for x, entry in zip(tensors, entries, strict=True)):
                pieces = list(map(list, zip(*tensors, strict=True)))
            elif all(entry.shape for entry in entries):
                least, most = shapes.lower(entries[0].shape[0]), shapes.upper(entries[0].shape[0])
                step = int(min(most, max(least, 1, len(tensors[0]) // (_PIECES_OF_A_LONE_BATCH if is_alone else 1))))
                pieces = [list(part) for part in zip(*(x.split(max(step, 1)) for x in tensors), strict=True)]
                pieces = [part for part in pieces if len(part[0]) >= least] or pieces
        for piece in pieces:
            if not all(map(_fits, piece, entries)):
                got = ", ".join(map(type_text, tensors))
                raise PtecError(f"A sample is {got}, but {function.name} takes {_wanted(function)}{_limits(entries)}.")
        return [Trial(function.name, _with_literals(function, piece), []) for piece in pieces]

    def _is_one_sample(self, trials: list[Trial]) -> bool:
        return bool(trials) and (self._has_state or len({trial.method for trial in trials}) > 1)

    def _of_calls(self, calls: Iterable[tuple[str, Any]], is_alone: bool = False) -> Iterator[Sample]:
        trials = [trial for name, given in calls for trial in self._trials(self._functions[name], given, is_alone)]
        if not self._is_one_sample(trials):
            yield from _shuffled([trial] for trial in trials)
            return
        length = max(1, len(trials) // _PIECES_OF_A_LONE_BATCH) if is_alone else len(trials)
        yield from _shuffled(trials[start : start + length] for start in range(0, len(trials), length))

    def _of_inputs(self, given: Any, is_alone: bool) -> Iterator[Sample]:
        if isinstance(given, Mapping) and given and given.keys() <= self._functions.keys():
            return self._of_calls(given.items())
        name = next(iter(self._functions)) if len(self._functions) == 1 else "forward"
        if name not in self._functions:
            raise PtecError(f"Give each sample as a dictionary of inputs by method: {', '.join(self._functions)}.")
        return self._of_calls([(name, given)], is_alone)

    def _of_file(self, path: Path, is_alone: bool) -> Iterator[Sample]:
        if files.suffix(path) == ".npz":
            yield from self._of_inputs(_arrays(path), is_alone)
        elif not self._model._calls_for:
            raise BadFileError(
                f"Cannot calibrate on {path}: only an hf: source says how a text, an image or a clip becomes its "
                "inputs. Save the inputs with numpy.savez, in .npz files, and keep other files out of their folder."
            )
        elif self._has_state and files.suffix(path) == ".txt":
            for line in _shuffled(filter(str.strip, _text_of(path).splitlines())):
                yield from self._of_text(line)
        else:
            calls = self._model._calls_for(path)
            yield from self._of_calls(calls if self._has_state else islice(calls, _MOST_SAMPLES))

    def _of_text(self, text: str) -> Iterator[Sample]:
        if not self._model._calls_for:
            raise PtecError(
                f"The sample {text[:40]!r} is a text, but the model takes tensors. For a file, give a Path."
            )
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "sample.txt")).write_text(" ".join(text.split()), encoding="utf-8")
            yield from self._of_calls(self._model._calls_for(path))

    def _of_item(self, item: Any, is_alone: bool) -> Iterator[Sample]:
        if isinstance(item, os.PathLike):
            return self._of_file(Path(item), is_alone)
        return self._of_text(item) if isinstance(item, str) else self._of_inputs(item, is_alone)

    def samples(self, items: list[Any]) -> list[Sample]:
        """Each item gets an equal share, since data is often sorted by class or by time."""
        found: list[Sample] = []
        for done, item in enumerate(_shuffled(items)):
            share = math.ceil((_MOST_SAMPLES - len(found)) / (len(items) - done))
            found += islice(self._of_item(item, len(items) == 1), share)
        return found


def _fits(tensor: Tensor, entry: Input) -> bool:
    pairs = zip(tensor.shape, entry.shape, strict=False)
    return tensor.ndim == len(entry.shape) and all(shapes.lower(dim) <= n <= shapes.upper(dim) for n, dim in pairs)


def _limits(entries: list[Input]) -> str:
    dims = dict.fromkeys(dim for entry in entries for dim in entry.shape if not isinstance(dim, int))
    return "".join(f", with {dim} from {dim.lo} to {dim.hi}" for dim in dims)


def _with_literals(function: Function, tensors: list[Tensor]) -> list[Any]:
    rest = iter(tensors)
    return [next(rest) if isinstance(entry.value, Value) else entry.value for entry in function.inputs]


def _copied(item: Any) -> Any:
    return pytree.tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), item)


def _items(calibration: Calibration) -> list[Any]:
    if isinstance(calibration, str | os.PathLike):
        return _files_in(Path(calibration))
    if isinstance(calibration, Tensor | np.ndarray | Mapping):
        return [calibration]
    if not isinstance(calibration, Iterable):
        raise PtecError(f"`calibration` must be a path or an iterable of inputs, not a {type(calibration).__name__}.")
    if isinstance(calibration, Sequence):
        return list(calibration)
    items = list(map(_copied, islice(calibration, _MOST_SAMPLES + 1)))
    if len(items) > _MOST_SAMPLES:
        warnings.warn(
            f"Only the first {_MOST_SAMPLES} items of `calibration` are read, which misleads if they are sorted. "
            f"Pass a list, or {_MOST_SAMPLES} items drawn from all of the data.",
            PtecWarning,
            stacklevel=5,
        )
    return items[:_MOST_SAMPLES]


def _is_text(item: Any) -> bool:
    return isinstance(item, str) or (isinstance(item, os.PathLike) and files.suffix(item) != ".npz")


def _warn_if_state_never_grows(functions: Sequence[Function], samples: Sequence[Sample]) -> None:
    stateful = {function.name for function in functions if function.states}
    if max(sum(trial.method in stateful for trial in sample) for sample in samples) == 1:
        warnings.warn(
            "The model has state, but each sample is one call from the initial state. Later calls may be far less "
            "exact than is measured. Stack the inputs of successive calls along a new first axis, in each sample.",
            PtecWarning,
            stacklevel=5,
        )


def _warn_if_all_alike(samples: Sequence[Sample]) -> None:
    first, *others = ([x for call in calls_of(sample) for x in call.tensors] for sample in samples)
    if all(len(first) == len(other) and all(map(torch.equal, first, other)) for other in others):
        warnings.warn(
            "All samples are the same, so the error on the held-out ones says nothing of other inputs. "
            "Calibrate on real inputs.",
            PtecWarning,
            stacklevel=5,
        )


def read(model: Model, functions: Sequence[Function], calibration: Calibration | None) -> Samples | None:
    """None if none are given, and the model makes none of its own."""
    if calibration is None:
        return model._samples_in(None) if model._samples_in else None
    items = _items(calibration)
    if model._samples_in and all(map(_is_text, items)):
        return model._samples_in("\n\n".join(x if isinstance(x, str) else _text_of(Path(x)) for x in items))
    with on_threads(1), torch.no_grad():  # A task may run the model to make a sample's later calls.
        found = _shuffled(_Reader(model, functions).samples(items))
    if len(found) < 2:
        raise PtecError(
            f"There is {'only one' if found else 'no'} sample to calibrate on. Give at least 2, since some are held "
            "out to measure the error, and better 100."
        )
    _warn_if_state_never_grows(functions, found)
    _warn_if_all_alike(found)
    count = max(1, len(found) // _HELD_OUT_SHARE)
    return Samples(lambda: found[count:], lambda: found[:count])


def calls_of(sample: Sample) -> Calls:
    return [Call(trial.method, [x for x in trial.inputs if isinstance(x, Tensor)]) for trial in sample]
