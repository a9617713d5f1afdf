"""Records: single elements of structured arrays, which kernels take by reference, as one pointer."""

from typing import Any

import numpy as np

from occfm.kernels.arrays import Record, aligned_zeros
from occfm.storage.checked import array_in
from occfm.storage.state import State


def new_record(dtype: np.dtype[Any]) -> Record:
    return aligned_zeros((1,), dtype)[0]


def record_state(record: Record) -> State:
    """One array for each field."""
    return State({}, {name: np.array(record[name], ndmin=1) for name in record.dtype.names})


def fill_record(record: Record, state: State) -> None:
    for name in record.dtype.names:
        field = record.dtype[name]
        record[name] = array_in(state, name, field.base, field.shape or (1,)).reshape(field.shape)
