"""Splits UTF-8 text into words and hashes them, with the result of `occfm/features/words.py`."""

import numpy as np

from occfm.features.keys import FNV_BASIS, FNV_PRIME, mix
from occfm.features.words import FIRST_UNSPACED, LAST_UNSPACED, SPACE, TABLED, Letters
from occfm.kernels.arrays import Bytes, unsigned
from occfm.kernels.jit import kernel

NO_WORD = -1


@kernel
def next_word(
    letters: Letters, seed: np.uint64, data: Bytes, position: int, stop: int
) -> tuple[np.uint64, int]:
    """The hash of the next word in sound UTF-8, and where it ends. That is `NO_WORD` if there is none."""
    bits = seed ^ FNV_BASIS
    word_stop = NO_WORD
    while position < stop:
        code, after = _character_at(data, position)
        letter = np.int64(letters[unsigned(code)]) if code < TABLED else code
        stands_alone = letter >= TABLED or FIRST_UNSPACED <= letter <= LAST_UNSPACED
        if word_stop != NO_WORD and (letter == SPACE or stands_alone):
            break
        position = after
        if letter != SPACE:
            bits = _with_character(bits, int(letter))
            word_stop = position
        if stands_alone:
            break
    return mix(bits), word_stop


@kernel(inline=True)
def _character_at(data: Bytes, position: int) -> tuple[int, int]:
    """The character that starts here, and where the next one does."""
    lead = np.int64(data[unsigned(position)])
    following = int(lead >= 0xC0) + int(lead >= 0xE0) + int(lead >= 0xF0)
    code = lead & (0x3F >> following) if following else lead
    for offset in range(1, following + 1):
        code = code << 6 | np.int64(data[unsigned(position + offset)]) & 0x3F
    return int(code), position + following + 1


@kernel(inline=True)
def _with_character(bits: np.uint64, code: int) -> np.uint64:
    """FNV-1a, continued over the character's bytes in UTF-8."""
    following = int(code >= 0x80) + int(code >= 0x800) + int(code >= 0x10000)
    lead_marker = (0xFF80 >> following) & 0xFF if following else 0
    bits = (bits ^ np.uint64(lead_marker | code >> 6 * following)) * FNV_PRIME
    for place in range(following - 1, -1, -1):
        bits = (bits ^ np.uint64(0x80 | code >> 6 * place & 0x3F)) * FNV_PRIME
    return bits
