"""What the join's rules need to know of everything that waits, in about 30 bytes of memory for each.

The entries are a queue with a hash index on their ids. Each gets a serial number as it comes, and they leave
in that order. They lie in pages that are reused, so an entry is never moved. A bucket of the index names its
newest entry, and each entry the next older one. Buckets are split one at a time as the queue grows (Litwin's
linear hashing), so no step has to rehash everything. No result depends on the pages or the buckets, and
neither is saved.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from occfm.kernels.arrays import Ints, Record, unsigned
from occfm.kernels.jit import kernel
from occfm.kernels.prefetch import prefetch
from occfm_worker.engine.join.chunks import STORED_ENTRY, RecordArray

# An entry's `kind`. The numbers are stored, and their order is used: up to `LABELLED` an event can still be
# learned, and up to `CENSORED` it counts as open.
OPEN = 0
"""An event that awaits its label."""
LABELLED = 1
"""An event that has its label, and awaits the end of its window."""
CENSORED = 2
"""An event whose window overlaps an outage of the labels."""
SETTLED = 3
"""An id that is kept only to spot duplicates."""
EARLY_LABEL = 4
"""A label that awaits its event."""

NOT_LEARNED, AS_NEGATIVE, AS_POSITIVE = range(3)
"""An entry's `learned_as`. Early learning may learn an event as a negative first, and then as a positive."""

STAGE_ENDS = np.array([*(step * 2.0 ** (octave - 14) for octave in range(12) for step in range(4, 8)), 1.0])
"""Early learning cuts the window into stages of age, and an entry's `stages` counts those that it has passed.
These are their ends, as fractions of the window. Each is at most a quarter beyond the one before."""
STAGES = len(STAGE_ENDS)

ABSENT = -1
"""In place of a serial number."""
NO_DELAY = -(2**62)
"""In place of the delay from an event to its label."""
MOST_ENTRIES = 2**31 - 2**24
"""A bucket has room for 31 bits of a serial number."""

ENTRY = np.dtype(
    [
        ("older", "u4"),  # How many serial numbers back the bucket's next entry is, or zero.
        ("label_slot", "u4"),
        *STORED_ENTRY.descr,
    ]
)
LABEL = np.dtype([("label", "f8"), ("weight", "f8"), ("delay_ms", "i8")])
"""Only entries that are `LABELLED` or an `EARLY_LABEL` have a label, so labels lie in slots of their own."""
_NO_LABEL = 0
"""The slot that all other entries share. It reads as a negative of weight 1."""

HEADER = np.dtype(
    [
        ("head", "i8"),  # The entries `head` to `tail - 1` are in the queue.
        ("tail", "i8"),
        ("buckets", "i8"),  # How many are in use.
        ("mask", "i8"),  # The bits of a hash that choose its bucket.
        ("label_slots", "i8"),  # How many have ever been used.
        ("free_label_slot", "i8"),  # The first of a list that is linked through `delay_ms`.
    ]
)

PAGE_BITS = 12
PAGE_SIZE = 1 << PAGE_BITS
_IN_USE = 1 << 31
"""A bucket that is not empty holds this bit, and the lower bits of a serial number."""
_SERIAL_BITS = _IN_USE - 1
_LOOK_AHEAD = 8


class Table(NamedTuple):
    """The entries as kernels take them."""

    pool: RecordArray
    pages: Ints
    """A ring, whose length is a power of two: where each page of serial numbers begins in the pool."""
    buckets: NDArray[np.uint32]
    labels: RecordArray
    header: Record


@kernel(inline=True)
def entry_of(table: Table, serial: int) -> Record:
    """The entry with this serial number, by reference."""
    return table.pool[unsigned(_place_in_pool(table, serial))]


@kernel(inline=True)
def label_of(table: Table, entry: Record) -> Record:
    """An entry's `label`, `weight` and `delay_ms`, by reference. With no label it reads as a negative."""
    return table.labels[entry.label_slot]


@kernel(inline=True)
def find(table: Table, id_hash: int) -> int:
    """The serial number of the newest entry with this id, or `ABSENT`."""
    serial = _newest_in(table, _bucket_of(table, id_hash))
    while serial >= table.header.head:
        entry = entry_of(table, serial)
        if entry.id_hash == id_hash:
            return serial
        serial = _next_older(entry, serial)
    return ABSENT


@kernel(inline=True)
def prefetch_ids(table: Table, id_hashes: Ints, current: int) -> None:
    """Start to load the buckets and entries of the ids that come a few places after the current one."""
    if current + _LOOK_AHEAD < len(id_hashes):
        far_id = id_hashes[unsigned(current + _LOOK_AHEAD)]
        prefetch(table.buckets, _bucket_of(table, far_id), 0)
        near_id = id_hashes[unsigned(current + _LOOK_AHEAD // 2)]  # Its bucket has arrived by now.
        prefetch(table.pool, _place_in_pool(table, _newest_in(table, _bucket_of(table, near_id))), 0)


@kernel(inline=True)
def enqueue(table: Table, id_hash: int, time_ms: int) -> int:
    """Add an `OPEN` entry, and return its serial number."""
    serial: int = table.header.tail
    bucket = _bucket_of(table, id_hash)
    older = _newest_in(table, bucket)
    entry = entry_of(table, serial)
    entry.older = 0 if older == ABSENT else serial - older
    entry.label_slot = _NO_LABEL
    entry.id_hash = id_hash
    entry.time_ms = time_ms
    entry.kind = OPEN
    entry.stages = 0
    entry.learned_as = NOT_LEARNED
    _set_newest(table, bucket, serial)
    table.header.tail += 1
    return serial


@kernel(inline=True)
def dequeue(table: Table) -> None:
    """Remove the oldest entry. A link to it may stay, since every search stops at the head."""
    header = table.header
    if header.head + _LOOK_AHEAD < header.tail:
        upcoming = entry_of(table, header.head + _LOOK_AHEAD)
        prefetch(table.buckets, _bucket_of(table, upcoming.id_hash), 0)
    entry = entry_of(table, header.head)
    bucket = _bucket_of(table, entry.id_hash)
    if _newest_in(table, bucket) == header.head:
        table.buckets[unsigned(bucket)] = 0
    drop_label(table, entry)
    header.head += 1


@kernel(inline=True)
def set_label(table: Table, entry: Record, label: float, weight: float, delay_ms: int) -> None:
    """Give an entry a label, in place of any that it has."""
    if entry.label_slot == _NO_LABEL:
        entry.label_slot = _take_label_slot(table)
    slot = label_of(table, entry)
    slot.label = label
    slot.weight = weight
    slot.delay_ms = delay_ms


@kernel(inline=True)
def drop_label(table: Table, entry: Record) -> None:
    """Free the slot of an entry's label, if it has one."""
    if entry.label_slot != _NO_LABEL:
        label_of(table, entry).delay_ms = table.header.free_label_slot
        table.header.free_label_slot = entry.label_slot
        entry.label_slot = _NO_LABEL


@kernel(inline=True)
def _take_label_slot(table: Table) -> int:
    header = table.header
    slot: int = header.free_label_slot
    if slot == _NO_LABEL:
        slot = header.label_slots
        header.label_slots += 1
    else:
        header.free_label_slot = table.labels[unsigned(slot)].delay_ms
    return slot


@kernel(inline=True)
def _place_in_pool(table: Table, serial: int) -> int:
    page = (serial >> PAGE_BITS) & (len(table.pages) - 1)
    return int(table.pages[unsigned(page)] + (serial & (PAGE_SIZE - 1)))


@kernel(inline=True)
def _bucket_of(table: Table, id_hash: int) -> int:
    """If the hash's bucket does not exist yet, its entries are in the one that it will be split from."""
    bucket: int = id_hash & table.header.mask
    return bucket if bucket < table.header.buckets else bucket & (table.header.mask >> 1)


@kernel(inline=True)
def _newest_in(table: Table, bucket: int) -> int:
    """The bucket has the lower bits of the serial number, and the upper ones follow from the tail."""
    held = np.int64(table.buckets[unsigned(bucket)])
    last = table.header.tail - 1
    return int(last - ((last - held) & _SERIAL_BITS)) if held else ABSENT


@kernel(inline=True)
def _set_newest(table: Table, bucket: int, serial: int) -> None:
    table.buckets[unsigned(bucket)] = (serial & _SERIAL_BITS) | _IN_USE


@kernel(inline=True)
def _next_older(entry: Record, serial: int) -> int:
    return int(serial - entry.older) if entry.older else ABSENT


@kernel
def add_buckets(table: Table, count: int) -> None:
    """Split buckets until there are `count`. Each new bucket takes its entries from one older bucket."""
    header = table.header
    while header.buckets < count:
        added = header.buckets
        if added > header.mask:
            header.mask = 2 * header.mask + 1
        source_bits = header.mask >> 1
        upcoming = _newest_in(table, (added + _LOOK_AHEAD) & source_bits)
        prefetch(table.pool, _place_in_pool(table, upcoming), 0)
        _split_bucket(table, added & source_bits, added)
        header.buckets += 1


@kernel(inline=True)
def _split_bucket(table: Table, source: int, added: int) -> None:
    """Deal the source's entries out to the two buckets. Both keep them newest first."""
    serial = _newest_in(table, source)
    table.buckets[unsigned(source)] = 0
    table.buckets[unsigned(added)] = 0
    last_kept = last_moved = ABSENT
    while serial >= table.header.head:
        entry = entry_of(table, serial)
        following = _next_older(entry, serial)
        entry.older = 0
        if (entry.id_hash & table.header.mask) == added:
            _link(table, added, last_moved, serial)
            last_moved = serial
        else:
            _link(table, source, last_kept, serial)
            last_kept = serial
        serial = following


@kernel(inline=True)
def _link(table: Table, bucket: int, newer: int, serial: int) -> None:
    if newer == ABSENT:
        _set_newest(table, bucket, serial)
    else:
        entry_of(table, newer).older = newer - serial


@kernel
def append_stored(table: Table, stored: RecordArray) -> None:
    """Add entries of the dtype `STORED_ENTRY`."""
    for at in range(len(stored)):
        if at + 2 * _LOOK_AHEAD < len(stored):
            prefetch(table.buckets, _bucket_of(table, stored[at + 2 * _LOOK_AHEAD].id_hash), 0)
        saved = stored[at]
        entry = entry_of(table, enqueue(table, saved.id_hash, saved.time_ms))
        entry.kind = saved.kind
        entry.stages = saved.stages
        entry.learned_as = saved.learned_as


@kernel
def apply_amendments(table: Table, amendments: RecordArray) -> None:
    """Set the labels and states of entries from records of the dtype `AMENDMENT`."""
    for at in range(len(amendments)):
        amendment = amendments[at]
        entry = entry_of(table, amendment.serial)
        entry.kind = amendment.kind
        entry.learned_as = amendment.learned_as
        if amendment.kind == LABELLED or amendment.kind == EARLY_LABEL:
            set_label(table, entry, amendment.label, amendment.weight, amendment.delay_ms)
        else:
            drop_label(table, entry)


@kernel
def mark_stages(table: Table, stage_heads: Ints) -> None:
    """As `Entries.restore_stages`."""
    serial = table.header.head
    for stage in range(len(stage_heads) - 1, -1, -1):
        while serial < stage_heads[stage]:
            entry = entry_of(table, serial)
            entry.stages = max(entry.stages, stage + 1)
            serial += 1
