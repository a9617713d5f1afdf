"""Finds a waiting entry by the hash of its id: open addressing with linear probing.

The table is derived from the entries, so it is never saved, and no result depends on its layout.
"""

import numpy as np

from occfm.features.keys import hash_bytes
from occfm.kernels.arrays import Bytes, Ints
from occfm.kernels.jit import kernel
from occfm.kernels.prefetch import prefetch

ABSENT = -1
_ID, _SERIAL = 0, 1
_FETCH_AHEAD = 8


def new_index(entries: int) -> Ints:
    """Shape (buckets, 2), at most two-thirds full with this many entries."""
    return np.full((1 << max(10, (entries * 3 // 2).bit_length()), 2), ABSENT, np.int64)


def has_room(index: Ints, entries: int) -> bool:
    return entries * 3 <= len(index) * 2


@kernel
def hash_ids(bounds: Ints, data: Bytes, hashes: Ints) -> None:
    for item in range(len(hashes)):
        hashes[item] = np.int64(hash_bytes(np.uint64(0), data, bounds[item], bounds[item + 1]))


@kernel
def _bucket(index: Ints, id_hash: int) -> int:
    mask = len(index) - 1
    bucket = id_hash & mask
    while index[bucket, _SERIAL] != ABSENT and index[bucket, _ID] != id_hash:
        bucket = (bucket + 1) & mask
    return bucket


@kernel
def fetch(index: Ints, id_hashes: Ints, place: int) -> None:
    """Start to bring the bucket of an id that is a few places further on into the cache."""
    if place + _FETCH_AHEAD < len(id_hashes):
        prefetch(index, id_hashes[place + _FETCH_AHEAD] & (len(index) - 1), 0)


@kernel
def find(index: Ints, id_hash: int) -> int:
    return int(index[_bucket(index, id_hash), _SERIAL])


@kernel
def put(index: Ints, id_hash: int, serial: int) -> None:
    bucket = _bucket(index, id_hash)
    index[bucket, _ID] = id_hash
    index[bucket, _SERIAL] = serial


@kernel
def put_all(index: Ints, id_hashes: Ints, first_serial: int) -> None:
    for place in range(len(id_hashes)):
        fetch(index, id_hashes, place)
        put(index, id_hashes[place], first_serial + place)


@kernel
def remove(index: Ints, id_hash: int, serial: int) -> None:
    """Forget the id, unless a later entry has taken it over."""
    hole = _bucket(index, id_hash)
    if index[hole, _SERIAL] != serial:
        return
    mask = len(index) - 1
    bucket = (hole + 1) & mask
    # Pull later members of the probe run back, so that no tombstones build up.
    while index[bucket, _SERIAL] != ABSENT:
        if (bucket - index[bucket, _ID]) & mask >= (bucket - hole) & mask:
            index[hole, _ID] = index[bucket, _ID]
            index[hole, _SERIAL] = index[bucket, _SERIAL]
            hole = bucket
        bucket = (bucket + 1) & mask
    index[hole, _SERIAL] = ABSENT
