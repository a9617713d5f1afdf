"""The queue of events, early labels and remembered ids that wait out their window.

Its entries are all in memory, and so are the newest payloads. Older payloads are sealed into chunks, which a
`ChunkStore` keeps. Where chunks begin depends on when checkpoints were made, so no result may depend on it.
"""

import bisect
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from occfm.features.rows import take_spans
from occfm.kernels.arrays import Bytes, Ints
from occfm.solvers.adaptive.migrations import upgraded_snapshot_bytes
from occfm.storage.checked import array_in, count_in, require, require_within, value_in
from occfm.storage.state import State
from occfm_worker.engine.fields import MappingChange
from occfm_worker.engine.join.chunks import (
    AMENDMENT,
    STORED_ENTRY,
    WORD_BYTES,
    Chunk,
    ChunkContents,
    ChunkStore,
    Extent,
    RecordArray,
    write_chunk,
)
from occfm_worker.engine.join.open_events.buffers import ArrayQueue
from occfm_worker.engine.join.open_events.entries import Entries
from occfm_worker.engine.join.open_events.payloads import (
    MISSING,
    Dropped,
    LayoutVersion,
    Payloads,
    bounds_in,
    feature_counts,
    pack,
)
from occfm_worker.engine.join.open_events.table import LABELLED, MOST_ENTRIES, SETTLED
from occfm_worker.engine.join.open_events.unsealed import UnsealedPayloads, find_starts

CHUNK_BYTES = 16 << 20
SMALLEST_CHUNK_BYTES = 1 << 20
"""Less is not worth a file, and goes into each checkpoint."""
_INDEXES_AT_ONCE = 16


class Pending:
    """All that waits in the join, wherever it is kept.

    `snapshot_bytes` has the size of each learner's prediction snapshot. `first` is the first serial number.
    """

    def __init__(
        self, snapshot_bytes: Sequence[int], dropped: Dropped, chunk_store: ChunkStore, first: int = 0
    ) -> None:
        self.entries = Entries(first)
        self.dropped = dropped
        self.chunk_store = chunk_store
        self._layouts = [LayoutVersion.beginning(first, snapshot_bytes)]
        self._chunks: list[Chunk] = []
        self._sealed_payloads = 0
        self._sealed_features = 0
        self._first_unsealed = first
        """Chunks hold the entries before this serial number."""
        self._changed = ArrayQueue()
        """The serial numbers of sealed entries that have changed since the last chunk."""
        self._unsealed = UnsealedPayloads()

    def __len__(self) -> int:
        return len(self.entries)

    @property
    def snapshot_bytes(self) -> list[int]:
        """The size of a prediction snapshot, for each of today's learners."""
        return self._layouts[-1].snapshot_bytes

    @property
    def mean_features(self) -> float:
        """The mean count of features in a payload."""
        features = self._sealed_features + self._unsealed.features
        payloads = self._sealed_payloads + len(self._unsealed)
        return features / max(payloads, 1)

    def chunk_sizes(self) -> dict[str, int]:
        """The bytes of each chunk that is still needed, by name."""
        return {chunk.name: chunk.extent.bytes for chunk in self._chunks if chunk.name}

    def payloads(self, serials: Ints) -> Payloads:
        """The payloads of these rising serial numbers, whose events were open when the last step ended."""
        words, starts = self._find(serials)
        edges = np.searchsorted(serials, [layout.first for layout in self._layouts[1:]]).tolist()
        spans = itertools.pairwise([0, *edges, len(serials)])
        parts = [
            layout.unpack(words, starts[start:stop], self.snapshot_bytes, self.dropped)
            for layout, (start, stop) in zip(self._layouts, spans, strict=True)
            if start < stop or layout is self._layouts[-1]  # Even an empty result needs the right columns.
        ]
        return Payloads.concat(parts)

    def add(self, payloads: Payloads, serials: Ints) -> None:
        """Keep row i as the payload of the new entry `serials[i]`, if that event can still be learned."""
        in_queue = np.flatnonzero(serials >= self.entries.head)
        rows = in_queue[self.entries.of(serials[in_queue])["kind"] <= LABELLED]
        if len(rows):
            self._keep(*pack(payloads, rows, serials[rows]))

    def extend(self, stored: RecordArray, amendments: RecordArray, payloads: Payloads) -> None:
        """Add entries from another queue, with an amendment and a payload for each."""
        serials = self.entries.tail + np.arange(len(stored))
        amendments["serial"] = serials
        self.entries.append(stored)
        self.entries.amend(amendments)
        self.add(payloads, serials)
        self.tidy()

    def note_changes(self, serials: Ints) -> None:
        """Remember that these entries have changed, so that the next chunk amends those that are sealed."""
        is_sealed = (self.entries.head <= serials) & (serials < self._first_unsealed)
        self._changed.append(serials[is_sealed])

    def tidy(self) -> None:
        """After each step: let go of what has left the queue, and seal what has piled up."""
        head = self.entries.head
        while self._chunks and self._chunks[0].extent.stop <= head:
            chunk = self._chunks.pop(0)
            self._sealed_payloads -= chunk.extent.payloads
            self._sealed_features -= chunk.extent.features
            if chunk.name:
                self.chunk_store.release(chunk.name)
        while len(self._layouts) > 1 and self._layouts[1].first <= head:
            del self._layouts[0]
        self._first_unsealed = max(self._first_unsealed, head)
        self._unsealed.drop_before(head)
        if self._unsealed_bytes() >= CHUNK_BYTES:
            self.seal()

    def seal(self) -> None:
        """Put all that is in no chunk into a new one, unless it is little."""
        if self._unsealed_bytes() < SMALLEST_CHUNK_BYTES:
            return
        self._add_chunk(self._write_chunk(self._unsealed_contents(), self._first_unsealed))
        self._changed.drop(len(self._changed))
        self._unsealed.drop_before(self.entries.tail)

    def remap(self, change: MappingChange) -> None:
        """Make the waiting payloads lose the features that a new mapping would not give."""
        self._begin_layout([layout.remapped(change) for layout in self._layouts], self.snapshot_bytes)

    def regroup(
        self, columns: Sequence[int], snapshot_sources: Sequence[int | None], snapshot_bytes: Sequence[int]
    ) -> None:
        """Fit the waiting payloads to a new list of learners.

        Column i of the scores is now the former column `columns[i]`. Learner i inherits the snapshots of the
        former learner `snapshot_sources[i]`, or gets void ones if that is None.
        """
        layouts = [layout.regrouped(columns, snapshot_sources) for layout in self._layouts]
        self._begin_layout(layouts, snapshot_bytes)

    def state(self, *, self_contained: bool) -> State:
        """The queue as it is saved: the names of its chunks, and all that is in none of them.

        A `self_contained` state holds what the chunks hold too, and so is the same wherever they began.
        """
        if self_contained:
            chunks = []
            contents = self._contents(self.entries.head, changed=np.zeros(0, np.int64))
        else:
            chunks = self._chunks
            contents = self._unsealed_contents()
        values = {
            "head": self.entries.head,
            "eras": [list(layout) for layout in self._layouts],
            "chunks": [chunk.name for chunk in chunks],
        }
        extents = np.array([chunk.extent for chunk in chunks], np.int64)
        arrays: dict[str, RecordArray] = {
            "extents": extents.reshape(-1, len(Extent._fields)),
            "arrivals": contents.entries.view(np.uint8),
            "notes": contents.amendments.view(np.uint8),
            "words": contents.words,
        }
        return State(values, arrays)

    def restored(self, state: State) -> "Pending":
        """A saved queue, with this one's learners and store. Of its chunks, only the indexes are read."""
        head = count_in(state, "head")
        names = value_in(state, "chunks", list)
        extents = array_in(state, "extents", np.int64, (len(names), len(Extent._fields)))
        require_within("extents", extents, 0, 2**62)
        chunks = [Chunk(name, Extent(*row)) for name, row in zip(names, extents.tolist(), strict=True)]

        pending = Pending(self.snapshot_bytes, self.dropped, self.chunk_store, head)
        pending._layouts = [LayoutVersion(*layout) for layout in value_in(state, "eras", list)]
        require(
            list(map(upgraded_snapshot_bytes, pending.snapshot_bytes)) == self.snapshot_bytes,
            "the open events' prediction snapshots are of other solvers",
        )
        lost_serials = pending._restore_chunks(chunks)
        pending._restore_unsealed(state)
        pending._settle(lost_serials)  # Last, since later amendments may have given them labels.
        if pending.snapshot_bytes != self.snapshot_bytes:
            pending._begin_layout(pending._layouts, self.snapshot_bytes)
        return pending

    def _restore_chunks(self, chunks: list[Chunk]) -> Ints:
        """Returns the serial numbers of the entries whose payloads are lost."""
        entries = self.entries
        lost_serials = [np.zeros(0, np.int64)]
        sealed_entries = chunks[-1].extent.stop - entries.head if chunks else 0
        require(0 <= sealed_entries <= MOST_ENTRIES, "the chunks of open events are out of order")
        self.chunk_store.keep([chunk.name for chunk in chunks if chunk.name])
        entries.with_room(sealed_entries, 0)  # At once, so that no bucket is split later.
        for chunk, index in self._read_indexes(chunks):
            stored, amendments = self._give_up(chunk) if index is None else chunk.load_index(index)
            if index is None:
                lost_serials.append(np.arange(chunk.extent.first, chunk.extent.stop))
            elif chunk.has_payloads and self.chunk_store.is_written_off(chunk.name):
                chunk, in_damaged_blocks = self._salvaged(chunk, stored, amendments)
                lost_serials.append(in_damaged_blocks)
            first = chunk.extent.first
            require(max(first, entries.head) == entries.tail, "the chunks of open events have gaps")
            entries.append(stored[entries.tail - first :])
            entries.amend(amendments)
            self._add_chunk(chunk)
        return np.concatenate(lost_serials)

    def _restore_unsealed(self, state: State) -> None:
        amendments = _records_in(state, "notes", AMENDMENT)
        self.entries.append(_records_in(state, "arrivals", STORED_ENTRY))
        self.entries.amend(amendments)
        self.note_changes(amendments["serial"])
        words = array_in(state, "words", np.int64, (None,))
        self._keep(words, bounds_in(words))

    def _read_indexes(self, chunks: list[Chunk]) -> Iterator[tuple[Chunk, Bytes | None]]:
        """Each chunk with the bytes of its index, or with None if it is lost."""
        for start in range(0, len(chunks), _INDEXES_AT_ONCE):
            group = chunks[start : start + _INDEXES_AT_ONCE]
            indexes = iter(self.chunk_store.read([chunk.index_request() for chunk in group if chunk.name]))
            for chunk in group:
                yield chunk, next(indexes) if chunk.name else None

    def _give_up(self, chunk: Chunk) -> tuple[RecordArray, RecordArray]:
        """Mark a chunk as lost. Entries that stand for no event replace its own, so serial numbers hold."""
        if chunk.name:
            self.chunk_store.release(chunk.name)
            chunk.name = ""
        serials = np.arange(chunk.extent.first, chunk.extent.stop)
        placeholders = np.zeros(len(serials), STORED_ENTRY)
        placeholders["id_hash"] = serials
        placeholders["kind"] = SETTLED
        return placeholders, np.zeros(0, AMENDMENT)

    def _salvaged(self, chunk: Chunk, stored: RecordArray, amendments: RecordArray) -> tuple[Chunk, Ints]:
        """A new chunk without this one's damaged blocks, and the serial numbers that those cover."""
        words, lost_serials = chunk.salvage(self.chunk_store)
        self.chunk_store.release(chunk.name)
        contents = ChunkContents(stored, amendments, words, bounds_in(words))
        return self._write_chunk(contents, chunk.extent.first), lost_serials

    def _settle(self, serials: Ints) -> None:
        """Make sure that these entries are never learned. Their ids stay, to spot duplicates."""
        amendments = self.entries.amendments(serials[serials >= self.entries.head])
        amendments = amendments[amendments["kind"] <= LABELLED]
        amendments["kind"] = SETTLED
        self.entries.amend(amendments)
        self.note_changes(amendments["serial"])

    def _write_chunk(self, contents: ChunkContents, first: int) -> Chunk:
        features = int(feature_counts(contents.words, contents.bounds[:-1]).sum())
        return write_chunk(contents, first, features, self.chunk_store)

    def _add_chunk(self, chunk: Chunk) -> None:
        """The chunk ends where the entries do."""
        self._chunks.append(chunk)
        self._sealed_payloads += chunk.extent.payloads
        self._sealed_features += chunk.extent.features
        self._first_unsealed = self.entries.tail

    def _begin_layout(self, earlier: list[LayoutVersion], snapshot_bytes: Sequence[int]) -> None:
        tail = self.entries.tail
        in_use = [layout for layout in earlier if layout.first < tail] if len(self) else []
        self._layouts = [*in_use, LayoutVersion.beginning(tail, snapshot_bytes)]

    def _unsealed_bytes(self) -> int:
        payload_bytes = len(self._unsealed.words) * WORD_BYTES
        entry_bytes = (self.entries.tail - self._first_unsealed) * STORED_ENTRY.itemsize
        return payload_bytes + entry_bytes + len(self._changed) * AMENDMENT.itemsize

    def _unsealed_contents(self) -> ChunkContents:
        changed = np.unique(self._changed.items)
        return self._contents(self._first_unsealed, changed[changed >= self.entries.head])

    def _contents(self, first: int, changed: Ints) -> ChunkContents:
        """The queue from the serial number `first` on, with amendments for the `changed` older entries."""
        serials = np.arange(first, self.entries.tail)
        entries = self.entries.of(serials)
        with_label = serials[entries["label_slot"] > 0]
        amendments = self.entries.amendments(np.append(changed, with_label))

        # Labels mostly come long before the window ends, and an event that is settled needs no payload.
        words, starts = self._find(serials[entries["kind"] <= LABELLED])
        needed_starts = starts[starts != MISSING]
        bounds = bounds_in(words)
        if len(needed_starts) < len(bounds) - 1:
            bounds, words = take_spans(bounds, words, np.searchsorted(bounds, needed_starts))
        return ChunkContents(self.entries.stored(serials), amendments, words, bounds)

    def _keep(self, words: Ints, bounds: Ints) -> None:
        """Keep packed payloads, for `_find` to find."""
        self._unsealed.append(words, bounds)

    def _find(self, serials: Ints) -> tuple[Ints, Ints]:
        """Words that hold the payloads of these rising serial numbers, and where each of those starts."""
        sealed = int(np.searchsorted(serials, self._first_unsealed))
        unsealed_starts = self._unsealed.starts_of(serials[sealed:])
        if not sealed:
            return self._unsealed.words, unsealed_starts
        parts = self._read_blocks(serials[:sealed])
        unsealed_starts = unsealed_starts[unsealed_starts != MISSING]
        if len(unsealed_starts):
            parts.append(self._unsealed.take(unsealed_starts))
        words = parts[0] if len(parts) == 1 else np.concatenate([np.zeros(0, np.int64), *parts])
        starts = bounds_in(words)[:-1]
        return words, find_starts(serials, words[starts], starts)

    def _read_blocks(self, serials: Ints) -> list[Ints]:
        """For each chunk that has any of these rising serial numbers, the blocks with their payloads."""
        requests = []
        start = at = 0
        while start < len(serials):
            at = bisect.bisect_right(self._chunks, int(serials[start]), at, key=lambda each: each.extent.stop)
            chunk = self._chunks[at]
            stop = int(serials.searchsorted(chunk.extent.stop))
            if chunk.has_payloads:
                requests.append(chunk.payloads_request(serials[start:stop]))
            start = stop
        return [data.view(np.int64) for data in self.chunk_store.read(requests) if data is not None]


def _records_in(state: State, name: str, dtype: np.dtype) -> RecordArray:
    data = array_in(state, name, np.uint8, (None,))
    require(len(data) % dtype.itemsize == 0, f"the array {name!r} is cut short")
    return data.view(dtype)
