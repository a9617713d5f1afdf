"""Splits free text into words, and tells free text from categories."""

import functools
import re
import unicodedata
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

MOST_WORDS = 256
"""Of one text. The rest is left out, so that a long text neither drowns the other fields nor is refused."""

SPACE = ord(" ")
TABLED = 0x10000
"""The characters from here on, such as emoji, are each a word."""
FIRST_UNSPACED, LAST_UNSPACED = 0x3040, 0x9FFF
"""Chinese and Japanese put no spaces between words, so each of these characters counts as one."""

Letters = NDArray[np.uint32]

_ALONE = f"{chr(FIRST_UNSPACED)}-{chr(LAST_UNSPACED)}{chr(TABLED)}-\U0010ffff"
_WORD = re.compile(f"[{_ALONE}]|[^ {_ALONE}]+")
_VARIATION_SELECTORS = range(0xFE00, 0xFE10)
_FEWEST_TEXTS = 20
_LEAST_MEAN_WORDS = 3
_LEAST_DISTINCT_SHARE = 0.5


def words_of(text: str) -> list[str]:
    """The runs of letters and digits, in lower case.

    >>> words_of("Don't buy ÉCLAIRS!")
    ['don', 't', 'buy', 'éclairs']
    """
    return _WORD.findall(text.translate(_folding()))[:MOST_WORDS]


def is_free_text(texts: Sequence[str]) -> bool:
    """Whether a sample of a field's values has sentences, which seldom repeat and so teach little whole."""
    if len(texts) < _FEWEST_TEXTS:
        return False
    spaced_words = sum(any(map(str.isalpha, word)) for text in texts for word in text.split())
    is_long = spaced_words >= _LEAST_MEAN_WORDS * len(texts)
    return is_long and len(set(texts)) >= _LEAST_DISTINCT_SHARE * len(texts)


@functools.cache
def letters() -> Letters:
    """Shape (TABLED,): what each character becomes in a word, or `SPACE` if it lies between words."""
    return np.frombuffer(bytearray(_folding().encode("utf-32-le")), np.uint32)


@functools.cache
def _folding() -> str:
    return "".join(map(_folded, range(TABLED)))


def _folded(code: int) -> str:
    character = chr(code)
    if unicodedata.category(character)[0] not in "LMN" or code in _VARIATION_SELECTORS:
        return " "
    return character.lower()[0]
