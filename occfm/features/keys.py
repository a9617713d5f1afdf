"""Feature keys: 64 bits, the same in every process and every release.

The top two bits give the kind of feature. The rest is the index itself, or a hash of the field's name
and, for a category, of the value's text. An integer category is hashed as its decimal text, so 196 in an
Avro record and "196" in a CSV file are one feature.
"""

import numpy as np

from occfm.kernels.arrays import Bytes, unsigned
from occfm.kernels.jit import kernel

BIN, INDEXED, NUMERIC, CATEGORY = range(4)
FIRST_GIVEN = np.uint64(INDEXED << 62)
"""Keys below this are bins, which a solver makes of a number. No record has one."""
HISTORY_KEY = FIRST_GIVEN - np.uint64(1)
"""The one such key that is no bin: the feature that the default solver makes of an event's history."""
BIN_BITS = np.uint64(5)
MAX_INDEX = 2**62 - 1

_PAYLOAD = np.uint64(MAX_INDEX)
_KIND_SHIFT = np.uint64(62)
FNV_BASIS = np.uint64(0xCBF29CE484222325)
FNV_PRIME = np.uint64(0x100000001B3)
ROOT = np.uint64(0)
"""The seed of a top-level field's name."""


@kernel
def mix(bits: np.uint64) -> np.uint64:
    """The SplitMix64 finaliser: a bijection in which every input bit reaches every output bit."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@kernel(inline=True)
def hash_bytes(seed: np.uint64, data: Bytes, start: int, stop: int) -> np.uint64:
    """The hash of `data[start:stop]`: FNV-1a, then mixed.

    A field's hash seeds its value's, which keeps the two apart.
    """
    bits = seed ^ FNV_BASIS
    for position in range(start, stop):
        bits = (bits ^ np.uint64(data[unsigned(position)])) * FNV_PRIME
    return mix(bits)


@kernel
def _hash_all(seed: np.uint64, data: Bytes) -> np.uint64:
    return hash_bytes(seed, data, 0, len(data))


@kernel
def tagged(kind: int, bits: np.uint64) -> np.uint64:
    """The key of this kind, such as `CATEGORY`, whose lower 62 bits are those of `bits`."""
    return (np.uint64(kind) << _KIND_SHIFT) | (bits & _PAYLOAD)


@kernel
def bin_key(number_key: np.uint64, number: int) -> np.uint64:
    """The key of a number's bin. Its bins differ in the last `BIN_BITS` bits, and sort with its key."""
    payload = number_key & _PAYLOAD
    hashed = np.uint64(1 << 56)
    # A small index is kept whole. Any other payload loses its last bits, to make room for the bin.
    is_small = number_key >> _KIND_SHIFT == INDEXED and payload < hashed
    group = payload if is_small else hashed | payload >> np.uint64(6)
    return group << BIN_BITS | np.uint64(number + 1)


@kernel
def zero_key(number_key: np.uint64) -> np.uint64:
    """The key of the category which says that a named number is there, and is zero."""
    return tagged(CATEGORY, mix(number_key))


@kernel
def kind_of(key: np.uint64) -> int:
    """Which of `BIN`, `INDEXED`, `NUMERIC` and `CATEGORY` a key is."""
    return int(key >> _KIND_SHIFT)


def hash_text(text: str, seed: int = 0) -> int:
    """The hash of a text's UTF-8 bytes, as `hash_bytes` gives it."""
    data = np.frombuffer(text.encode("utf-8", "surrogatepass"), np.uint8)
    return int(_hash_all(np.uint64(seed), data))


def prefix_seed(prefix: str) -> int:
    """The seed with which the rest of a name hashes as the whole name does."""
    bits = int(FNV_BASIS)
    for byte in prefix.encode("utf-8", "surrogatepass"):
        bits = (bits ^ byte) * int(FNV_PRIME) % 2**64
    return bits ^ int(FNV_BASIS)


def index_key(index: int) -> int:
    """The key of a feature that is known by its index, as in a sparse matrix or a LIBSVM file."""
    if not 0 <= index <= MAX_INDEX:
        raise ValueError(f"a feature index must be between 0 and {MAX_INDEX}, not {index}")
    return INDEXED << 62 | index


def numeric_key(field: str) -> int:
    """The key of a field that holds a number."""
    return NUMERIC << 62 | hash_text(field) & MAX_INDEX


def category_key(field: str, value: str) -> int:
    """The key of one value of a categorical field."""
    return CATEGORY << 62 | hash_text(value, hash_text(field)) & MAX_INDEX
