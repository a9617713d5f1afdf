"""Notices that a producer of explicit labels sends a 0 at once, and a positive when the outcome comes.

A 0 is then no outcome, and only says that the event is to be learned. While such *corrections* are common,
the join treats a labelled event as implicit mode treats any: it awaits a positive until the window closes.
"""

from occfm.kernels.arrays import Record
from occfm.kernels.jit import kernel

_FEWEST_CORRECTIONS = 20
_COMMON = 0.05
_RARE = 0.01
"""Corrections are learned from when they are a `_COMMON` fraction of the positives until they are `_RARE`."""
_MEMORY = 0.999


@kernel(inline=True)
def are_common(corrections: float, positives: float) -> bool:
    """Whether so many corrections among so many positives are a producer's habit, and no stray conflicts."""
    return corrections >= _FEWEST_CORRECTIONS and corrections >= _COMMON * positives


@kernel(inline=True)
def count_positive(progress: Record, is_correction: bool) -> None:
    """Count an event's first positive label, and decide whether corrections are learned from now on."""
    progress.positives = _MEMORY * progress.positives + 1
    progress.corrections = _MEMORY * progress.corrections + is_correction
    if are_common(progress.corrections, progress.positives):
        progress.learns_corrections = 1
    elif progress.corrections < _RARE * progress.positives:
        progress.learns_corrections = 0


def expect_corrections(progress: Record) -> None:
    """Learn corrections from the start, until enough positives have shown that there are none."""
    progress["positives"] += _FEWEST_CORRECTIONS
    progress["corrections"] += _FEWEST_CORRECTIONS
    progress["learns_corrections"] = 1
