"""How deeply JSON is nested, found without parsing it."""

import numpy as np

from occfm.kernels.arrays import Bytes
from occfm.kernels.jit import kernel

_QUOTE, _BACKSLASH, _OPENING, _CLOSING = b'"\\{}'
_TO_BRACE = ord("{") - ord("[")


def depth_of(text: bytes) -> int:
    """How deeply the objects and arrays of JSON lie within each other."""
    return _depth_of(np.frombuffer(text, np.uint8))


@kernel
def _depth_of(text: Bytes) -> int:
    depth = deepest = 0
    in_string = is_escaped = False
    for byte in text:
        # Free of branches, which the bytes of JSON would keep mispredicting.
        in_string ^= (byte == _QUOTE) & (not is_escaped)
        is_escaped = (byte == _BACKSLASH) & (not is_escaped)
        brace = byte | _TO_BRACE
        depth += (not in_string) * (int(brace == _OPENING) - int(brace == _CLOSING))
        deepest = max(deepest, depth)
    return deepest
