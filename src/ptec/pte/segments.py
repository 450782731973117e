"""The data that follows the flatbuffer in a `.pte` or `.ptd` file."""

from typing import BinaryIO

from ptec.pte.model import Data, JoinedData
from ptec.pte.schema import HEADER_OFFSET

ALIGNMENT = 128
OVERREAD = 16  # XNNPACK's kernels may read this far past a tensor.
_CHUNK = 1 << 26  # One write may be cut short at 2 GB.


class Segments:
    """Places each distinct `Data` once, in the order of first use, and lists the segments that point at them."""

    def __init__(self, alignment: int = 1) -> None:
        self.size = 0
        self._alignment = max(alignment, ALIGNMENT)
        self._offsets: dict[tuple[str, int], int] = {}
        self._contents: list[Data] = []
        self._segments: dict[tuple[int, int], int] = {}

    def aligned(self, offset: int) -> int:
        return offset + -offset % self._alignment

    def place(self, data: Data) -> int:
        """The offset of `data` from the start of the segments."""
        key = (data.digest, data.size)
        if key not in self._offsets:
            self._offsets[key] = self.size
            self._contents.append(data)
            self.size = self.aligned(self.size + data.size + OVERREAD)
        return self._offsets[key]

    def share_last_piece(self, whole: JoinedData) -> None:
        """Places `whole`, and lets its last piece serve for equal data that is placed later."""
        inner_offset, last = whole.pieces[-1]
        offset = self.place(whole) + inner_offset
        if offset == self.aligned(offset):
            self._offsets.setdefault((last.digest, last.size), offset)

    def span(self, offset: int, size: int) -> int:
        """The index of a segment that covers these bytes. Segments may overlap."""
        return self._segments.setdefault((offset, size), len(self._segments))

    def add(self, data: Data) -> int:
        """The index of a segment that holds just `data`."""
        return self.span(self.place(data), data.size)

    def table(self) -> list[dict[str, int]]:
        return [{"offset": offset, "size": size} for offset, size in self._segments]

    def write(self, file: BinaryIO) -> None:
        for data in self._contents:
            _write_data(data, file)
            file.write(bytes(self.aligned(data.size + OVERREAD) - data.size))


def _write_pieces(data: JoinedData, file: BinaryIO) -> None:
    end = 0
    for offset, piece in data.pieces:
        file.write(bytes(offset - end))
        _write_data(piece, file)
        end = offset + piece.size


def _write_data(data: Data, file: BinaryIO) -> None:
    if isinstance(data, JoinedData):
        _write_pieces(data, file)
        return
    if not data.size:
        return
    view = memoryview(data.read()).cast("B")
    if len(view) != data.size:
        raise ValueError(f"data {data.digest} has {len(view)} bytes, but declared {data.size}")
    file.writelines(view[start : start + _CHUNK] for start in range(0, data.size, _CHUNK))


def with_header(flatbuffer: bytes, header: bytes, segments: Segments) -> bytes:
    """Fill in the room left after the identifier, and pad to where the segments start."""
    filled = flatbuffer[:HEADER_OFFSET] + header + flatbuffer[HEADER_OFFSET + len(header) :]
    return filled.ljust(segments.aligned(len(filled)), b"\0")
