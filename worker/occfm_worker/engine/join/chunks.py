"""A chunk is a stretch of the join's queue as bytes that never change, so a store needs it only once.

    payloads     of the events that were still open, in blocks that can be read and checked alone
    blocks       a table of those blocks                                        ┐
    entries      the stretch's entries                                          ├ the chunk's index
    amendments   their labels, and what has become of earlier chunks' entries   ┘

The indexes alone restore all that the join keeps in memory.
"""

import itertools
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from occfm.kernels.arrays import Bytes, Ints
from occfm.kernels.jit import kernel

RecordArray = NDArray[Any]
"""An array with a structured dtype."""

STORED_ENTRY = np.dtype(
    [("id_hash", "i8"), ("time_ms", "i8"), ("kind", "i1"), ("stages", "i1"), ("learned_as", "i1")]
)
"""An entry of the queue as it is saved, without its label. `open_events/table.py` explains the fields."""

AMENDMENT = np.dtype(
    [
        ("serial", "i8"),
        ("label", "f8"),
        ("weight", "f8"),
        ("delay_ms", "i8"),
        ("kind", "i1"),
        ("learned_as", "i1"),
    ]
)
"""The label and the present state of a saved entry. A later amendment replaces an earlier one."""

WORD_BYTES = 8
"""Payloads are written in 64-bit words."""

_BLOCK_WORDS = 1024
_FIRST_SERIAL, _FIRST_WORD, _CHECKSUM = range(3)
_BLOCK_COLUMNS = 3
_ODD_FACTOR = 0x2545F4914F6CDD1D


class ChunkRequest(NamedTuple):
    """Asks a chunk store for spans of a chunk's bytes, joined end to end."""

    name: str
    spans: list[tuple[int, int]]
    is_sound: Callable[[Bytes], bool]
    """Checks the joined bytes, so that a store can try another copy of a damaged chunk."""


class ChunkStore(Protocol):
    """Keeps chunks for the engine, whose results do not depend on where they are kept."""

    def put(self, data: Bytes) -> str:
        """Keep a new chunk, and return a name that no other chunk has."""

    def read(self, requests: Sequence[ChunkRequest]) -> list[Bytes | None]:
        """The bytes for each request. Damaged ones are None if their chunk is written off."""

    def is_written_off(self, name: str) -> bool:
        """Whether the operator has accepted the loss of whatever is damaged in this chunk."""

    def keep(self, names: Sequence[str]) -> None:
        """Announce the chunks that a restored engine needs."""

    def release(self, name: str) -> None:
        """Announce that the engine will not read this chunk again."""


class MemoryChunkStore:
    """A `ChunkStore` that keeps every chunk in memory."""

    def __init__(self) -> None:
        self._chunks: dict[str, Bytes] = {}
        self._numbers = itertools.count()

    def put(self, data: Bytes) -> str:
        name = str(next(self._numbers))
        self._chunks[name] = data
        return name

    def read(self, requests: Sequence[ChunkRequest]) -> list[Bytes | None]:
        return [spans_of(self._chunks[request.name], request.spans) for request in requests]

    def is_written_off(self, name: str) -> bool:
        return False

    def keep(self, names: Sequence[str]) -> None:
        self._chunks = {name: self._chunks[name] for name in names}

    def release(self, name: str) -> None:
        del self._chunks[name]


def spans_of(data: Bytes, spans: Sequence[tuple[int, int]]) -> Bytes:
    """These spans of a chunk's bytes, joined end to end."""
    return np.concatenate([data[start:stop] for start, stop in spans])


class ChunkContents(NamedTuple):
    """A stretch of the queue, ready to be sealed into a chunk or saved in a checkpoint."""

    entries: RecordArray
    """Of the dtype `STORED_ENTRY`."""
    amendments: RecordArray
    words: Ints
    """The payloads, end to end."""
    bounds: Ints
    """Payload i is `words[bounds[i]:bounds[i + 1]]`."""


class Extent(NamedTuple):
    """What a checkpoint records about a chunk, in this order: its entries, and the sizes of its parts."""

    first: int
    stop: int
    """The chunk has the entries with the serial numbers `first` to `stop - 1`."""
    payloads: int
    features: int
    words: int
    blocks: int
    amendments: int
    index_crc: int

    @property
    def part_ends(self) -> list[int]:
        """The byte offsets at which the payloads, the blocks, the entries and the amendments end."""
        sizes = [
            self.words * WORD_BYTES,
            (self.blocks + 1) * _BLOCK_COLUMNS * WORD_BYTES,
            (self.stop - self.first) * STORED_ENTRY.itemsize,
            self.amendments * AMENDMENT.itemsize,
        ]
        return list(itertools.accumulate(sizes))

    @property
    def bytes(self) -> int:
        return self.part_ends[-1]


@dataclass
class Chunk:
    """The little that stays in memory of a sealed chunk: enough to ask a store for any of its payloads."""

    name: str
    """Empty if the chunk is lost."""
    extent: Extent
    blocks: Ints = field(default_factory=lambda: np.zeros((1, _BLOCK_COLUMNS), np.int64))
    """Shape (blocks + 1, 3): the serial number of each block's first payload, its first word, and its
    checksum. The last row only says where the words end."""

    @property
    def has_payloads(self) -> bool:
        return len(self.blocks) > 1

    def index_request(self) -> ChunkRequest:
        """A request for the bytes that `load_index` takes."""
        payloads_end, *_, end = self.extent.part_ends

        def is_sound(data: Bytes) -> bool:
            return zlib.crc32(data.data) == self.extent.index_crc

        return ChunkRequest(self.name, [(payloads_end, end)], is_sound)

    def load_index(self, data: Bytes) -> tuple[RecordArray, RecordArray]:
        """Keep the table of blocks, and return the chunk's entries and amendments."""
        payloads_end, blocks_end, entries_end, _ = self.extent.part_ends
        blocks, entries, amendments = np.split(data, [blocks_end - payloads_end, entries_end - payloads_end])
        self.blocks = blocks.view(np.int64).reshape(-1, _BLOCK_COLUMNS).copy()
        return entries.view(STORED_ENTRY), amendments.view(AMENDMENT)

    def payloads_request(self, serials: Ints) -> ChunkRequest:
        """A request for the blocks that hold the payloads of these rising serial numbers."""
        blocks = self.blocks
        block_of_serial = np.maximum(np.searchsorted(blocks[:-1, _FIRST_SERIAL], serials, "right") - 1, 0)
        is_new_block = np.append(True, block_of_serial[1:] != block_of_serial[:-1])
        wanted = block_of_serial[is_new_block]
        starts = WORD_BYTES * blocks[wanted, _FIRST_WORD]
        stops = WORD_BYTES * blocks[wanted + 1, _FIRST_WORD]

        def is_sound(data: Bytes) -> bool:
            lengths = stops - starts
            if len(data) != lengths.sum() or lengths.min() <= 0:
                return False
            found = checksums(data.view(np.int64), lengths // WORD_BYTES)
            return np.array_equal(found, blocks[wanted, _CHECKSUM])

        return ChunkRequest(self.name, _merged_spans(starts, stops), is_sound)

    def salvage(self, chunk_store: ChunkStore) -> tuple[Ints, Ints]:
        """The words of the blocks that are sound, and the serial numbers that the other blocks cover."""
        payloads_end = self.extent.part_ends[0]
        request = ChunkRequest(self.name, [(0, payloads_end)], lambda data: len(data) == payloads_end)
        (data,) = chunk_store.read([request])
        words = np.zeros(self.extent.words, np.int64) if data is None else data.view(np.int64)
        lengths = np.diff(self.blocks[:, _FIRST_WORD])
        is_sound = checksums(words, lengths) == self.blocks[:-1, _CHECKSUM]
        first_serials = self.blocks[:-1, _FIRST_SERIAL]
        serials = np.arange(first_serials[0], self.extent.stop)
        serial_counts = np.diff(first_serials, append=self.extent.stop)
        return words[np.repeat(is_sound, lengths)], serials[np.repeat(~is_sound, serial_counts)]


def _merged_spans(starts: Ints, stops: Ints) -> list[tuple[int, int]]:
    """Spans that touch become one, so that they take one read."""
    is_apart = starts[1:] != stops[:-1]
    merged_starts = starts[np.append(True, is_apart)]
    merged_stops = stops[np.append(is_apart, True)]
    return list(zip(merged_starts.tolist(), merged_stops.tolist(), strict=True))


def write_chunk(contents: ChunkContents, first: int, features: int, chunk_store: ChunkStore) -> Chunk:
    """Put a new chunk in the store. Its entries begin at the serial number `first`, and its payloads hold
    `features` features in all."""
    entries, amendments, words, bounds = contents
    blocks = _table_of_blocks(words, bounds)
    data = np.concatenate([part.reshape(-1).view(np.uint8) for part in (words, blocks, entries, amendments)])
    extent = Extent(
        first=first,
        stop=first + len(entries),
        payloads=len(bounds) - 1,
        features=features,
        words=len(words),
        blocks=len(blocks) - 1,
        amendments=len(amendments),
        index_crc=zlib.crc32(data[words.nbytes :].data),
    )
    return Chunk(chunk_store.put(data), extent, blocks)


def _table_of_blocks(words: Ints, bounds: Ints) -> Ints:
    """A block holds the payloads that begin within the same `_BLOCK_WORDS` words, so none is ever cut."""
    payload_starts = bounds[:-1]
    begins_block = np.diff(payload_starts // _BLOCK_WORDS, prepend=-1) > 0
    block_starts = payload_starts[begins_block]
    blocks = np.zeros((len(block_starts) + 1, _BLOCK_COLUMNS), np.int64)
    blocks[:-1, _FIRST_SERIAL] = words[block_starts]
    blocks[:, _FIRST_WORD] = np.append(block_starts, len(words))
    blocks[:-1, _CHECKSUM] = checksums(words, np.diff(blocks[:, _FIRST_WORD]))
    return blocks


def checksums(words: Ints, lengths: Ints) -> Ints:
    """A checksum for each block, where the blocks lie end to end in `words` and have these lengths."""
    sums = np.empty(len(lengths), np.int64)
    _sum_blocks(words, lengths, sums)
    return sums


@kernel
def _sum_blocks(words: Ints, lengths: Ints, sums: Ints) -> None:
    """Each round is invertible, so a change to any one word shows. It is several times as fast as a CRC."""
    start = 0
    for block in range(len(lengths)):
        stop = start + lengths[block]
        total = np.uint64(lengths[block])
        for word in words[start:stop]:
            total = (total ^ np.uint64(word)) * np.uint64(_ODD_FACTOR)
            total = total << np.uint64(29) | total >> np.uint64(35)
        sums[block] = np.int64(total)
        start = stop
