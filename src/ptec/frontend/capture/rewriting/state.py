"""State in plain attributes. Calls are like the turns of a loop, whose carried values live in buffers."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import is_fake, unset_fake_temporarily
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

from ptec.frontend.capture.rewriting.graph.blocks import Block
from ptec.frontend.capture.rewriting.graph.recording import Varying
from ptec.frontend.capture.rewriting.graph.writes import written_by
from ptec.frontend.capture.rewriting.running.forms import Choice
from ptec.frontend.capture.rewriting.running.heap import Place, holders_of
from ptec.frontend.capture.rewriting.running.joining import Changes, Join, Sample, Variables, new_tensors, within
from ptec.frontend.capture.rewriting.running.layout import Carried, Outside, key_of
from ptec.frontend.capture.rewriting.running.ownership import Own
from ptec.frontend.capture.rewriting.running.paths import outcome_of, put_all
from ptec.frontend.capture.rewriting.running.trace import active
from ptec.frontend.capture.rewriting.stops import Again
from ptec.frontend.graphs import KEPT_PREFIX

_MOST_PASSES = 12


class _Stored(NamedTuple):
    """A carried tensor: its buffer, and the buffer of its sizes if they vary."""

    name: str
    slot: Carried
    room: list[int]

    @property
    def sizes_name(self) -> str:
        return f"{self.name}_sizes"

    def initial(self, first: torch.Tensor) -> dict[str, torch.Tensor]:
        buffer = torch.zeros(self.room, dtype=self.slot.dtype)
        buffer[tuple(map(slice, first.shape))] = first
        return {self.name: buffer} | ({self.sizes_name: torch.tensor(first.shape)} if self.slot.varying else {})

    def read(self, model: torch.nn.Module) -> torch.Tensor:
        value: torch.Tensor = getattr(model, self.name)
        for axis in self.slot.varying:
            size = getattr(model, self.sizes_name)[axis].item()
            torch._check(size >= self.slot.sizes[axis].least)
            torch._check(size <= self.room[axis])
            active().recorder.sizes.typical[size.node.expr] = self.slot.sizes[axis].typical
            value = value.narrow(axis, 0, size)
        return value.clone(memory_format=torch.contiguous_format)

    def write(self, model: torch.nn.Module, value: torch.Tensor) -> None:
        window = getattr(model, self.name)
        for axis in self.slot.varying:
            getattr(model, self.sizes_name)[axis].copy_(torch.scalar_tensor(value.shape[axis], dtype=torch.int64))
            window = window.narrow(axis, 0, value.shape[axis])
        window.copy_(value)


def _names(model: torch.nn.Module) -> dict[int, str]:
    """Of each holder that the model reaches, by its id."""
    names: dict[int, str] = {}
    pending: list[tuple[str, Any]] = list(model.named_modules())
    for path, value in pending:
        for holder in (holder for holder in holders_of(value) if id(holder) not in names):
            names[id(holder)] = path
            inner = holder.items() if isinstance(holder, dict) else enumerate(holder) if type(holder) is list else ()
            pending += [(f"{path}.{key}".lstrip("."), x) for key, x in inner if not str(key).startswith("_mod")]
    return names


class Attributes:
    """`buffers` are those that the model has been given for this trace, and `real` its own tensors by name."""

    def __init__(self, model: torch.nn.Module, buffers: dict[str, torch.Tensor], real: dict[str, Any]) -> None:
        self._model, self._buffers, self._trace = model, buffers, active()
        own = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
        self._real = {id(fake): real[name] for name, fake in own if name in real}
        self._variables = Variables(others=[model])
        self._heap, self._paths = Own(self._variables.roots), _names(model)
        self._registers = {id(table) for m in model.modules() for table in (m._buffers, m._parameters)}
        self._samples = [Sample({}, Block())]
        self._most: dict[Any, float] = {}  # Of each size that a pass has left.

    def _name(self, place: Place) -> str:
        path = self._paths.get(id(place.holder), "")
        return f"{path}.{place.key}".lstrip(".") if isinstance(place.key, str | int) else path

    def _is_registered(self, place: Place) -> bool:
        """A buffer that starts as None is kept as a plain attribute is."""
        return id(place.holder) in self._registers and self._heap.value_at(place) is not None

    def _joined(self) -> Join:
        outside = Outside(self._trace.recorder, set(), self._heap.has)
        return Join(self._samples, self._heap, outside, self._variables, None)

    def _call(self, given: Changes, forward: Callable[[], Any]) -> tuple[Any, Changes]:
        def call() -> Any:
            put_all(given, self._variables)
            return forward()

        result, changes = outcome_of(call, self._variables)
        assigned = {place: changes.pop(place) for place in list(changes) if self._is_registered(place)}
        if any(isinstance(value, Choice) for value in assigned.values()):
            self._trace.refuse("a buffer is replaced by another kind of value on some paths.")
        put_all(assigned, self._variables)
        return result, {place: value for place, value in changes.items() if self._heap.holds(place)}

    def _pass(self, join: Join, forward: Callable[[], Any]) -> Join:
        recorder, block = self._trace.recorder, Block()
        with within(block):
            tensors, _ = new_tensors(join.carried)
            recorder.assume()
            _, changes = self._call(join.unpacked(iter(tensors)), forward)
            self._heap.restore()
            self._samples.append(Sample(changes, block))
            join = self._joined()
            given = {key_of(size) for tensor in tensors for size in tensor.shape if not isinstance(size, int)}
            for size in (size for tensor in join.packed(-1) for size in tensor.shape):
                self._most[key_of(size)] = 0 if key_of(size) in given else recorder.sizes.most(size)
        return self._joined()

    def _settled(self, forward: Callable[[], Any]) -> Join:
        join = self._joined()
        for _ in range(_MOST_PASSES):
            self._trace.errors.clear()
            earlier, join = join, self._pass(join, forward)
            if join.signature == earlier.signature:
                self._trace.errors.clear()
                break
        else:
            self._trace.refuse(f"each call leaves another kind of value in {self._name(join.unlike(earlier))}.")
        return join

    def _stored(self, join: Join) -> Iterator[_Stored]:
        with within(Block()):
            packed = [join.packed(sample) for sample in range(len(self._samples))]
        places = [place for place, layout in join.layouts.items() for _ in layout.carried]
        for number, (place, slot, *values) in enumerate(zip(places, join.carried, *packed, strict=True)):
            sizes = zip(*(value.shape for value in values), strict=True)
            room = [max(self._most_of(size) for size in axis) for axis in sizes]
            if math.inf in room:
                self._trace.refuse(
                    f"{self._name(place)} can grow from call to call, or has a size without a maximum. Keep only its "
                    "last items, as in x[-100:], or assert its size, and give each Dim a max."
                )
            name = "".join(c if c.isalnum() else "_" for c in self._name(place))
            room = [most if isinstance(size, Varying) else size for most, size in zip(room, slot.sizes, strict=True)]
            yield _Stored(f"{KEPT_PREFIX}{name}_{number}", slot, list(map(int, room)))

    def _most_of(self, size: Any) -> float:
        return self._most[key_of(size)] if key_of(size) in self._most else self._trace.recorder.sizes.most(size)

    def _first_values(self, join: Join, stored: list[_Stored]) -> dict[str, torch.Tensor]:
        with disable_proxy_modes_tracing(), unset_fake_temporarily(), torch._C.DisableTorchFunction():
            values = [self._real.get(id(value), value) for value in join.packed(0)]
            if any(is_fake(value) and value.numel() for value in values):
                self._trace.refuse("a list that changes its length from call to call must start empty.")
            plain = [torch.zeros(x.shape, dtype=x.dtype) if is_fake(x) else x.detach() for x in values]
            return {
                name: x for each, first in zip(stored, plain, strict=True) for name, x in each.initial(first).items()
            }

    def _refuse_sharing(self, values: list[torch.Tensor], read: list[torch.Tensor]) -> None:
        storages = [value.untyped_storage()._cdata for value in values]
        if len(set(storages)) < len(storages):
            nodes = self._trace.recorder.tracer.graph.nodes
            written = {x.meta["val"].untyped_storage()._cdata for n in nodes for x in written_by(n) if "val" in x.meta}
            if written.intersection(value.untyped_storage()._cdata for value in read):
                self._trace.refuse("two attributes may hold one tensor, which the next call changes. Use .clone().")

    def carried_through(self, forward: Callable[[], Any]) -> Any:
        """The result of `forward`, run on the attributes that the last call left."""
        join = self._settled(forward)
        stored = list(self._stored(join))
        if not self._buffers and stored:
            self._buffers |= self._first_values(join, stored)
            self._trace.end(Again())
        read = [each.read(self._model) for each in stored]
        result, changes = self._call(join.unpacked(iter(read)), forward)
        self._samples.append(Sample(changes, block := Block()))
        if (last := self._joined()).signature != join.signature:
            self._trace.refuse("its attributes do not settle into fixed kinds of values.")
        self._trace.recorder.add(block)
        values = last.packed(-1)
        self._refuse_sharing(values, read)
        for each, value in zip(stored, values, strict=True):
            each.write(self._model, value)
        return result
