"""Lists whose length may come to depend on data. Each keeps its identity, so every reference sees the change."""

from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import torch
from torch.utils import _pytree as pytree

from ptec.frontend.capture.rewriting.running.forms import Constant, Leaf, boxed, kind_of
from ptec.frontend.capture.rewriting.running.layout import Outside
from ptec.frontend.capture.rewriting.running.runs import Parts, Run, mould_of
from ptec.frontend.capture.rewriting.running.trace import active


def refuse_varying_length(*_: Any, **__: Any) -> NoReturn:
    trace = active()
    trace.demand_rewriting()
    trace.line = trace.here()
    trace.refuse(
        "the number of items depends on data or on a dynamic size, and this use of them cannot be followed. Loop over "
        "them with `for`, index them, or make them a tensor with torch.stack, torch.cat or torch.tensor."
    )


class _Barrier:
    """The only item that code written in C finds in a list of varying length."""

    __torch_function__ = classmethod(refuse_varying_length)
    __index__ = __int__ = __float__ = __bool__ = __getattr__ = refuse_varying_length


def _found_when_called(name: str) -> Any:
    """In `xs.append(f(xs))`, the method is looked up before `f` may have made the length vary."""

    def method(items: "Listed", *args: Any, **kwargs: Any) -> Any:
        return getattr(Varied if isinstance(items, Varied) else list, name)(items, *args, **kwargs)

    return method


class Listed(list[Any]):
    """A list that a rewritten function has made."""

    def refill(self, parts: Iterable[Any]) -> None:
        parts = list(parts)
        is_varying = any(isinstance(part, Run) for part in parts)
        self.__class__ = Varied if is_varying else Listed
        self.__dict__ = {"parts": parts} if is_varying else {}
        list.__init__(self, [_Barrier()] if is_varying else parts)

    def __copy__(self) -> "Listed":
        return of_parts(parts_of(self))

    copy = __copy__
    append, clear, count, index, insert, pop, remove, reverse, sort = map(
        _found_when_called, ("append", "clear", "count", "index", "insert", "pop", "remove", "reverse", "sort")
    )

    def __iter__(self) -> Iterator[Any]:
        for item in list.__iter__(self):
            yield item
            if isinstance(self, Varied):
                refuse_varying_length()

    def extend(self, items: Iterable[Any]) -> None:
        self.refill(parts_of(self) + parts_of(items))

    def __iadd__(self, items: Iterable[Any]) -> "Listed":  # type: ignore[misc]
        self.extend(items)
        return self

    def __add__(self, other: Any) -> Any:
        return of_parts(parts_of(self) + parts_of(other)) if isinstance(other, list) else NotImplemented

    def __radd__(self, other: Any) -> Any:
        return of_parts(parts_of(other) + parts_of(self)) if isinstance(other, list) else NotImplemented


def parts_of(items: Iterable[Any]) -> Parts:
    return tuple(items.parts if isinstance(items, Varied) else items)


def of_parts(parts: Iterable[Any]) -> Listed:
    made = Listed()
    made.refill(parts)
    return made


def of_rows(tensor: torch.Tensor) -> Listed:
    """As `tensor.unbind()`."""
    return of_parts([Run(Leaf(tensor.dtype, tensor.ndim - 1), (tensor,), Constant(None))])


class Varied(Listed):
    parts: list[Any]

    __iter__ = __len__ = __reversed__ = __eq__ = __ne__ = __mul__ = __rmul__ = __imul__ = refuse_varying_length
    __delitem__ = __reduce_ex__ = index = count = remove = sort = __lt__ = __gt__ = refuse_varying_length
    __hash__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        return "[...]"

    @property
    def length(self) -> Any:
        return sum(part.length if isinstance(part, Run) else 1 for part in self.parts)

    def __bool__(self) -> bool:
        active().demand_rewriting()
        return active().decide(self.length > 0)

    def append(self, item: Any) -> None:
        self.parts.append(item)

    def clear(self) -> None:
        self.refill(())

    def insert(self, index: Any, item: Any) -> None:
        if kind_of(index) is not type(index) or index != 0:
            refuse_varying_length()
        self.parts.insert(0, item)

    def as_run(self) -> Run:
        recorder = active().recorder
        mould = mould_of([tuple(self.parts)], Outside(recorder, recorder.symbols(), bool), keeps_prefix=False)
        if mould is None:
            active().refuse("a list of varying length holds items of different types or shapes. Make them alike.")
        run: Run = mould.cast(tuple(self.parts))[0]
        return run

    def _is_plain(self, index: Any) -> bool:
        """Whether the item at `index` is a part of its own, as are all between it and that end."""
        if type(index) is not int or not -len(self.parts) <= index < len(self.parts):
            return False
        return not any(isinstance(part, Run) for part in (self.parts[index:] if index < 0 else self.parts[: index + 1]))

    def _stacked_run(self) -> Run:
        run = self.as_run()
        return run if run.axis.value is None else refuse_varying_length()

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, slice):
            return self.parts[index] if self._is_plain(index) else self.as_run().item(_number(index))
        if index.stop is None and index.step is None and type(index.start) is int and self._is_plain(index.start - 1):
            return of_parts(self.parts[index.start :])
        run = self._stacked_run()
        if index == slice(None, None, -1):
            return of_parts([run._replace(columns=tuple(column.flip(0) for column in run.columns))])
        return of_parts([run._replace(columns=tuple(column[index] for column in run.columns))])

    def __setitem__(self, index: Any, item: Any) -> None:
        if self._is_plain(index):
            self.parts[index] = item
            return
        run = self._stacked_run()
        if isinstance(index, slice) or not isinstance(run.form, Leaf) or (run.form.rank is None) != bool(kind_of(item)):
            refuse_varying_length()
        [column], row = run.columns, boxed(item)
        if row.dtype is not column.dtype:
            refuse_varying_length()
        self.parts[:] = [run._replace(columns=(column.select_scatter(row, 0, _number(index)),))]

    def pop(self, index: Any = -1) -> Any:
        if self._is_plain(index):
            return self.parts.pop(index)
        if type(index) is not int or index not in (0, -1):
            refuse_varying_length()
        item = self[index]
        self.refill(self[1:].parts if index == 0 else self[:-1].parts)
        return item

    def reverse(self) -> None:
        self.refill(self[::-1].parts)

    def __contains__(self, item: Any) -> bool:
        run = self.as_run()
        if not isinstance(run.form, Leaf) or run.form.rank:
            refuse_varying_length()
        active().demand_rewriting()
        return bool((run.columns[0] == boxed(item)).any())


def _number(index: Any) -> Any:
    return index.item() if isinstance(index, torch.Tensor) else index


for _kind in (Listed, Varied):
    pytree._private_register_pytree_node(
        _kind,
        lambda items: (list(items), None),
        lambda items, _: list(items),
        flatten_with_keys_fn=lambda items: ([(pytree.SequenceKey(at), x) for at, x in enumerate(items)], None),
    )
