"""The owner of the table of entries, which gives kernels room and checks what is restored."""

import numpy as np

from occfm.kernels.arrays import Ints
from occfm.storage.checked import require, require_within
from occfm_worker.engine.join.chunks import AMENDMENT, STORED_ENTRY, RecordArray
from occfm_worker.engine.join.open_events.buffers import grow
from occfm_worker.engine.join.open_events.table import (
    EARLY_LABEL,
    ENTRY,
    HEADER,
    LABEL,
    NO_DELAY,
    OPEN,
    PAGE_BITS,
    PAGE_SIZE,
    STAGES,
    Table,
    add_buckets,
    append_stored,
    apply_amendments,
    mark_stages,
)

_FEWEST_BUCKETS = 1024
_ROOMY_BUCKETS = 1 << 22
"""Up to this many, there are two for each entry. Memory matters more beyond, and there are two for three."""


class Entries:
    """Owns the arrays of a `Table`. Kernels cannot allocate, so this class makes room before they run."""

    def __init__(self, first_serial: int = 0) -> None:
        self._header = np.zeros(1, HEADER)[0]
        self._header["head"] = first_serial
        self._header["tail"] = first_serial
        self._header["buckets"] = _FEWEST_BUCKETS
        self._header["mask"] = _FEWEST_BUCKETS - 1
        self._header["label_slots"] = 1
        self._arrays: dict[str, RecordArray] = {
            "pool": np.zeros(0, ENTRY),
            "pages": np.zeros(1, np.int64),
            "buckets": np.zeros(_FEWEST_BUCKETS, np.uint32),
            "labels": np.array([(0.0, 1.0, NO_DELAY)], LABEL),
        }
        self._first_page = first_serial >> PAGE_BITS
        self._stop_page = self._first_page
        self._free_pages: list[int] = []
        self._pool_size = 0

    @property
    def head(self) -> int:
        """The serial number of the oldest entry."""
        return int(self._header["head"])

    @property
    def tail(self) -> int:
        """The serial number that the next entry will get."""
        return int(self._header["tail"])

    def __len__(self) -> int:
        return self.tail - self.head

    def with_room(self, entries: int, labels: int) -> Table:
        """The table, with room for so many more entries and labels.

        Let go of it before the next call, or its arrays cannot grow in place.
        """
        self._map_pages(self.tail + entries)
        most = len(self) + entries
        buckets = max(min(2 * most, _ROOMY_BUCKETS), 2 * most // 3)
        grow(self._arrays, "buckets", buckets)
        grow(self._arrays, "labels", int(self._header["label_slots"]) + labels)
        table = self._table()
        add_buckets(table, buckets)
        return table

    def of(self, serials: Ints) -> RecordArray:
        """Copies of these entries, which must be in the queue."""
        pages = self._arrays["pages"]
        page_starts = pages[(serials >> PAGE_BITS) & (len(pages) - 1)]
        copies: RecordArray = self._arrays["pool"].take(page_starts + (serials & (PAGE_SIZE - 1)))
        return copies

    def stored(self, serials: Ints) -> RecordArray:
        """These entries in the dtype `STORED_ENTRY`, which `append` takes."""
        return self.of(serials)[list(STORED_ENTRY.names or ())].astype(STORED_ENTRY)

    def amendments(self, serials: Ints) -> RecordArray:
        """The labels and states of these entries in the dtype `AMENDMENT`, which `amend` takes."""
        entries = self.of(serials)
        amendments = np.empty(len(serials), AMENDMENT)
        amendments["serial"] = serials
        amendments[["label", "weight", "delay_ms"]] = self._arrays["labels"].take(entries["label_slot"])
        amendments["kind"] = entries["kind"]
        amendments["learned_as"] = entries["learned_as"]
        return amendments

    def append(self, stored: RecordArray) -> None:
        """Check saved entries, and add them to the queue."""
        require_within("stages", stored["stages"], 0, STAGES + 1)
        require_within("kind", stored["kind"], OPEN, EARLY_LABEL + 1)
        append_stored(self.with_room(len(stored), 0), stored)

    def amend(self, amendments: RecordArray) -> None:
        """Check saved amendments, and apply those whose entries are still in the queue."""
        amendments = amendments[amendments["serial"] >= self.head]
        require_within("serial", amendments["serial"], self.head, self.tail)
        require_within("kind", amendments["kind"], OPEN, EARLY_LABEL + 1)
        require(np.isfinite(amendments["label"] + amendments["weight"]).all(), "a label is NaN or infinite")
        apply_amendments(self.with_room(0, len(amendments)), amendments)

    def restore_stages(self, stage_heads: Ints) -> None:
        """Mark the entries before each stage's head as having passed that stage.

        This is why an entry needs no amendment each time that it passes one.
        """
        mark_stages(self._table(), np.minimum(stage_heads, self.tail))

    def _table(self) -> Table:
        return Table(**self._arrays, header=self._header)

    def _map_pages(self, stop_serial: int) -> None:
        """Free the pages that the head has left, and give a page to each serial number before this one."""
        pages = self._arrays["pages"]
        first_page = self.head >> PAGE_BITS
        self._free_pages += [int(pages[page % len(pages)]) for page in range(self._first_page, first_page)]
        self._first_page = first_page

        stop_page = -(-stop_serial // PAGE_SIZE)
        if stop_page - first_page > len(pages):
            pages = self._widen_ring(1 << (stop_page - first_page).bit_length())
        for page in range(self._stop_page, stop_page):
            if not self._free_pages:
                self._free_pages.append(self._pool_size)
                self._pool_size += PAGE_SIZE
            pages[page % len(pages)] = self._free_pages.pop()
        self._stop_page = max(self._stop_page, stop_page)
        grow(self._arrays, "pool", self._pool_size)

    def _widen_ring(self, length: int) -> Ints:
        narrow = self._arrays["pages"]
        in_use = np.arange(self._first_page, self._stop_page)
        wide = np.zeros(length, np.int64)
        wide[in_use % length] = narrow[in_use % len(narrow)]
        self._arrays["pages"] = wide
        return wide
