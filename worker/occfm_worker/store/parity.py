"""Parity for a chunk's file, from which damage in any one place is mended.

Checkpoints share their chunks, so an older checkpoint is seldom a spare copy. The chunk is cut into 64 equal
stripes, and the file holds:

    the chunk      unchanged, so its spans can be read as they are
    parity         the XOR of the stripes
    footer         a CRC-32 of each stripe, and the chunk's length

A file of format 2 has only the chunk.
"""

import zlib

import numpy as np
from numpy.typing import NDArray

from occfm.kernels.arrays import Bytes

_STRIPES = 64
_FOOTER = np.dtype([("checksums", "<u4", _STRIPES), ("length", "<u8")])


def with_parity(chunk: Bytes) -> Bytes:
    """The file to store for a chunk."""
    stripes = _stripes_of(chunk)
    footer = np.array([(_checksums(stripes), len(chunk))], _FOOTER)
    return np.concatenate([chunk, np.bitwise_xor.reduce(stripes), footer.view(np.uint8)])


def chunk_in(file: Bytes) -> tuple[Bytes, bool]:
    """The chunk in a stored file, and whether a stripe of it was mended. Wider damage stays in it."""
    if len(file) < _FOOTER.itemsize:
        return file, False
    footer = file[-_FOOTER.itemsize :].view(_FOOTER)[0]
    length = int(footer["length"])
    parity = file[length : -_FOOTER.itemsize]
    if length > len(file) or len(parity) != _stripe_bytes(length):
        return file, False
    stripes = _stripes_of(file[:length])
    damaged = np.flatnonzero(_checksums(stripes) != footer["checksums"])
    if len(damaged) != 1:
        return file[:length], False
    stripes[damaged] ^= np.bitwise_xor.reduce(stripes) ^ parity
    return stripes.reshape(-1)[:length], True


def _stripe_bytes(length: int) -> int:
    return -(-length // _STRIPES)


def _stripes_of(chunk: Bytes) -> Bytes:
    """A copy of shape (stripes, bytes in each), filled up with zeros."""
    stripes = np.zeros((_STRIPES, _stripe_bytes(len(chunk))), np.uint8)
    stripes.reshape(-1)[: len(chunk)] = chunk
    return stripes


def _checksums(stripes: Bytes) -> NDArray[np.uint32]:
    return np.array([zlib.crc32(stripe) for stripe in stripes], np.uint32)
