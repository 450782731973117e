"""Flatbuffers from declared tables: a deterministic writer, and a reader that trusts nothing.

A table's value is a dict, in which a missing key or None is an absent field. A union's value is `(tag, dict)`.
"""

import mmap
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

_CODES = dict(zip("u8 i8 u16 i16 u32 i32 u64 i64 f32 f64 bool".split(), "BbHhIiQqfd?", strict=True))  # noqa: SIM905
_SCALARS = {name: struct.Struct("<" + code) for name, code in _CODES.items()}
_OFFSET = _SCALARS["u32"]

# A scalar's name, "string", a one-element list for a vector, a table, a union, or None for an unused slot.
Kind: TypeAlias = "str | Sequence[Kind] | Table | Union | None"
Buffer: TypeAlias = bytes | memoryview | mmap.mmap


class Union:
    """One of several tables. Tags count from 1."""

    def __init__(self, *members: "Table") -> None:
        self.members = members


class Table:
    """Fields in the schema's order."""

    def __init__(self, /, **fields: Kind) -> None:
        self.fields: dict[str, tuple[int, Kind]] = {}  # A union's slot is its tag's; its table is in the next one.
        self.slots = 0
        for name, kind in fields.items():
            if kind is not None:
                self.fields[name] = (self.slots, kind)
            self.slots += 2 if isinstance(kind, Union) else 1


def _scalar(kind: Kind) -> struct.Struct | None:
    return _SCALARS.get(kind) if isinstance(kind, str) else None


def serialize(table: Table, value: Mapping[str, Any], identifier: bytes, *, reserve: int = 0) -> bytes:
    """Encode `value`, leaving `reserve` zero bytes after the identifier for a header."""
    writer = _Writer(bytearray(bytes(4) + identifier + bytes(reserve)))
    _OFFSET.pack_into(writer.out, 0, writer.table(table, value))
    return bytes(writer.out)


class _Layout(NamedTuple):
    """Where the fields go in every table of one kind that has the same fields present."""

    vtable: int
    alignment: int
    body: struct.Struct
    scalars: list[str]
    children: list[tuple[str, Kind, int, int]]  # Name, kind, and the places of the offset and of a union's tag.


class _Writer:
    """Writes front to back, each parent before its children, since offsets may only point forwards."""

    def __init__(self, out: bytearray) -> None:
        self.out = out
        self._layouts: dict[tuple[object, ...], _Layout] = {}

    def table(self, table: Table, value: Mapping[str, Any]) -> int:
        present = [name for name, item in value.items() if item is not None]
        key = (table, *present)
        layout = self._layouts.get(key) or self._layouts.setdefault(key, self._lay_out(table, present))
        out, start = self.out, self._start(layout.alignment)
        out += layout.body.pack(start - layout.vtable, *[value[name] for name in layout.scalars])
        for name, kind, place, tag_place in layout.children:
            if isinstance(kind, Union):
                tag, member = value[name]
                out[start + tag_place] = tag
                child = self.table(kind.members[tag - 1], member)
            else:
                child = self._child(kind, value[name])
            _OFFSET.pack_into(out, start + place, child - start - place)
        return start

    def _start(self, alignment: int) -> int:
        """Pad so that what follows the next four bytes, a length or a vtable's offset, is aligned."""
        self.out += bytes(-(len(self.out) + 4) % alignment)
        return len(self.out)

    def _lay_out(self, table: Table, present: list[str]) -> _Layout:
        cells: list[tuple[int, int, str, str]] = []  # Size, slot, name, format.
        for name in present:
            slot, kind = table.fields[name]
            if scalar := _scalar(kind):
                cells.append((scalar.size, slot, name, scalar.format[1:]))
            elif isinstance(kind, Union):
                cells += [(1, slot, name, "x"), (4, slot + 1, name, "4x")]
            else:
                cells.append((4, slot, name, "4x"))
        cells.sort(key=lambda cell: (-cell[0], cell[1]))  # Largest first needs no padding.
        places, end = [0] * table.slots, 4
        for size, slot, _, _ in cells:
            places[slot], end = end, end + size
        vtable = self._start(2)
        self.out += struct.pack(f"<{2 + table.slots}H", 4 + 2 * table.slots, end, *places)
        return _Layout(
            vtable,
            alignment=max(4, cells[0][0]) if cells else 4,
            body=struct.Struct("<i" + "".join(code for *_, code in cells)),
            scalars=[name for _, _, name, code in cells if "x" not in code],
            children=[
                (name, table.fields[name][1], places[slot], places[slot - 1])
                for _, slot, name, code in cells
                if code == "4x"
            ],
        )

    def _child(self, kind: Kind, value: Any) -> int:
        if isinstance(kind, Table):
            return self.table(kind, value)
        out = self.out
        if kind == "string":
            text, start = value.encode(errors="backslashreplace"), self._start(4)
            out += _OFFSET.pack(len(text)) + text + b"\0"
            return start
        assert isinstance(kind, Sequence)
        if scalar := _scalar(kind[0]):
            start = self._start(max(4, scalar.size))
            out += struct.pack(f"<I{len(value)}{scalar.format[1:]}", len(value), *value)
            return start
        start = self._start(4)
        out += _OFFSET.pack(len(value)) + bytes(4 * len(value))
        for index, item in enumerate(value, 1):
            place = start + 4 * index
            _OFFSET.pack_into(out, place, self._child(kind[0], item) - place)
        return start


class MalformedError(ValueError):
    """A buffer does not follow its format. The message says how."""


class Span(NamedTuple):
    """Where a byte vector lies in its buffer."""

    offset: int
    size: int


MAX_ITEMS = 20_000_000
_ITEMS_PER_TABLE = 10  # About what a table costs in memory and time, against one number.


class Budget:
    """Bounds the work spent on a file. Its parts may refer to each other many times over, so its size does not."""

    def __init__(self, items: int = MAX_ITEMS) -> None:
        self._limit = self._left = items

    def spend(self, items: int) -> None:
        self._left -= items
        if self._left < 0:
            raise MalformedError(f"it unfolds to more than the limit of {self._limit:,} entries")


def parse(table: Table, buffer: Buffer, end: int | None = None, budget: Budget | None = None) -> dict[str, Any]:
    """Decode `buffer[:end]`. An absent scalar reads as 0, any other absent field as None, a byte vector as a `Span`."""
    try:
        with memoryview(buffer) as whole, whole[:end] as view:
            reader = _Reader(view, budget or Budget(min(MAX_ITEMS, 8 * len(view) + 4096)))
            return reader.table(table, reader.follow(0))
    except struct.error:
        raise MalformedError("an offset points outside the data") from None


class _Reader:
    def __init__(self, buffer: memoryview, budget: Budget) -> None:
        self._buffer = buffer
        self._spend = budget.spend
        self._vtables: dict[tuple[Table, int], tuple[dict[str, Any], list[tuple[str, Kind, int, int]]]] = {}

    def follow(self, place: int) -> int:
        target: int = place + _OFFSET.unpack_from(self._buffer, place)[0]
        if target == place or target % 4:
            raise MalformedError(f"the offset at byte {place} is not valid")
        return target

    def table(self, table: Table, start: int) -> dict[str, Any]:
        self._spend(_ITEMS_PER_TABLE)
        buffer = self._buffer
        key = (table, start - _SCALARS["i32"].unpack_from(buffer, start)[0])
        defaults, present = self._vtables.get(key) or self._vtables.setdefault(key, self._vtable(*key))
        value = defaults.copy()
        for name, kind, place, tag_place in present:
            if scalar := _scalar(kind):
                value[name] = scalar.unpack_from(buffer, start + place)[0]
            elif not isinstance(kind, Union):
                value[name] = self._child(kind, self.follow(start + place))
            elif tag_place and (tag := _SCALARS["u8"].unpack_from(buffer, start + tag_place)[0]):
                # A later schema may have more members. Whether that matters is for the caller to say.
                known = tag <= len(kind.members)
                value[name] = (tag, self.table(kind.members[tag - 1], self.follow(start + place)) if known else {})
        return value

    def _vtable(self, table: Table, start: int) -> tuple[dict[str, Any], list[tuple[str, Kind, int, int]]]:
        self._spend(_ITEMS_PER_TABLE + table.slots)
        size = _SCALARS["u16"].unpack_from(self._buffer, start)[0] if start >= 0 else 0
        if size < 4 or size % 2 or start % 2 or start + size > len(self._buffer):
            raise MalformedError(f"the field list at byte {start} is not valid")
        count = min(table.slots, size // 2 - 2)
        places = struct.unpack_from(f"<{count}H", self._buffer, start + 4) + (0,) * (table.slots - count)
        defaults = {name: 0 if _scalar(kind) else None for name, (_, kind) in table.fields.items()}
        present: list[tuple[str, Kind, int, int]] = []
        for name, (slot, kind) in table.fields.items():
            value_slot = slot + 1 if isinstance(kind, Union) else slot
            if places[value_slot]:
                present.append((name, kind, places[value_slot], places[slot]))
        return defaults, present

    def _child(self, kind: Kind, start: int) -> Any:
        if isinstance(kind, Table):
            return self.table(kind, start)
        assert isinstance(kind, Sequence)
        item = "u8" if kind == "string" else kind[0]
        scalar = _scalar(item)
        count, first = _OFFSET.unpack_from(self._buffer, start)[0], start + 4
        end = first + count * (scalar.size if scalar else 4)
        if end > len(self._buffer):
            raise MalformedError(f"the list at byte {start} runs past the end of the data")
        if item == "u8" and kind != "string":
            return Span(first, count)
        self._spend(count)
        if kind == "string":
            if end == len(self._buffer) or self._buffer[end]:
                raise MalformedError(f"the string at byte {start} has no end")
            return str(self._buffer[first:end], "utf-8", "replace")
        if scalar:
            return struct.unpack_from(f"<{count}{scalar.format[1:]}", self._buffer, first)
        return [self._child(item, self.follow(place)) for place in range(first, end, 4)]
