import struct

import pytest

from ptec.flatbuffer import MalformedError, Span, Table, Union, parse, serialize

LEAF = Table(number="i64")
ALL = Table(
    small="u8",
    gone=None,
    wide="f64",
    choice=Union(Table(), LEAF),
    name="string",
    flag="bool",
    short="i16",
    numbers=["i64"],
    names=["string"],
    leaves=[LEAF],
    leaf=LEAF,
    blob=["u8"],
)
VALUE = {
    "small": 200,
    "wide": -0.25,
    "choice": (2, {"number": -(2**63)}),
    "name": "é",
    "flag": True,
    "short": -3,
    "numbers": (1, 2**40),
    "names": ["", "ab"],
    "leaves": [{"number": 1}, {"number": 2}],
    "leaf": {"number": 7},
}


def test_every_kind_comes_back():
    encoded = serialize(ALL, {**VALUE, "blob": b"xyz"}, b"TEST")
    decoded = parse(ALL, encoded)
    blob = decoded.pop("blob")
    assert encoded[4:8] == b"TEST"
    assert decoded == VALUE
    assert isinstance(blob, Span)
    assert encoded[blob.offset :][: blob.size] == b"xyz"


def test_absent_fields_read_as_zero_or_none():
    decoded = parse(ALL, serialize(ALL, {"name": None}, b"TEST"))
    assert {name for name, value in decoded.items() if value is not None} == {"small", "wide", "flag", "short"}
    assert not any(decoded.values())


@pytest.mark.parametrize("name", ["", "a", "abcd", "abcdefgh"])
def test_eight_byte_numbers_are_aligned(name):
    encoded = serialize(ALL, {"name": name, "numbers": [0x1122334455667788], "leaf": {"number": 0x0102030405}}, b"TEST")
    assert [encoded.index(struct.pack("<q", number)) % 8 for number in (0x1122334455667788, 0x0102030405)] == [0, 0]


def test_older_and_newer_schemas_read_each_other():
    older, newer = Table(a="u32"), Table(a="u32", b="u32")
    assert parse(older, serialize(newer, {"a": 1, "b": 2}, b"TEST")) == {"a": 1}
    assert parse(newer, serialize(older, {"a": 1}, b"TEST")) == {"a": 1, "b": 0}


def test_every_cut_is_refused():
    encoded = serialize(ALL, VALUE, b"TEST")
    for end in range(len(encoded)):
        with pytest.raises(MalformedError):
            parse(ALL, encoded, end)


def test_a_small_buffer_cannot_unfold_without_limit():
    count = 2000
    table = Table(rows=[["i32"]])
    encoded = bytearray(serialize(table, {"rows": [[0] * count] + [[]] * (count - 1)}, b"TEST"))
    first = encoded.index(struct.pack("<I", count)) + 4
    for index in range(count):  # Point every row at the long one.
        struct.pack_into("<I", encoded, first + 4 * index, 4 * (count - index))
    with pytest.raises(MalformedError, match="unfolds"):
        parse(table, bytes(encoded))
