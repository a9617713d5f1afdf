"""Tells whether the model foresaw a change in the labels, or only followed it.

A model that learns quickly soon agrees with broken labels too. What gives a bug away is the short run of
errors in one direction before it has. A cumulative sum (Page 1954) finds such a run, however short.
"""

import numpy as np

from occfm.kernels.arrays import Record
from occfm.kernels.jit import kernel

FORESIGHT = np.dtype(
    [
        # Of the block that is filling: the sum of the predictions, and the present and the highest sum of a
        # run of errors.
        ("predicted", "f8"),
        ("run", "f8"),
        ("highest_run", "f8"),
        # The run that the block before ended on, and the highest runs of the last two blocks, oldest first.
        ("carried_run", "f8"),
        ("surprises", "f8", (2,)),
        # How far predictions usually lie from labels, in least jumps, and over how many blocks.
        ("bias", "f8"),
        ("blocks", "i8"),
        # The labels' usual level, and the error that is tolerated at that level, as of the last block.
        ("level", "f8"),
        ("tolerance", "f8"),
    ]
)
"""How one series of predictions bears on changes in one direction. Checkpoints store its bytes.

In every function here, `sign` is 1 for rises and -1 for falls.
"""

_BIAS_MEMORY = 256
_MOST_BIAS = 0.5
"""In least jumps. Predictions that are usually further off, as with weighted examples, excuse nothing."""
_LEAST_MOVE = 0.25
"""In least jumps."""


@kernel(inline=True)
def add_outcome(foresight: Record, sign: float, label: float, prediction: float) -> None:
    """Add a label, and what was predicted for it, to the block that is filling.

    A run grows while the model has missed more of a change than it has predicted.
    """
    missed = sign * (label - prediction)
    predicted = sign * (prediction - foresight.level)
    foresight.run = max(foresight.run + missed - predicted - foresight.tolerance, 0.0)
    foresight.highest_run = max(foresight.highest_run, foresight.run)
    foresight.predicted += prediction


@kernel
def close_foresight(
    foresight: Record, sign: float, labels: Record, least_jump: float, most_surprise: float
) -> bool:
    """End the block that is filling, before the signal `labels` ends its own.

    Returns whether the predictions have moved away from the labels' usual level in this direction, with no
    run of errors over `most_surprise` in the three blocks that a jump spans.
    """
    latest_surprise = foresight.carried_run + foresight.highest_run
    surprise = max(foresight.surprises[0], foresight.surprises[1], latest_surprise)
    foresight.surprises[0] = foresight.surprises[1]
    foresight.surprises[1] = latest_surprise
    foresight.carried_run = foresight.run
    mean_prediction = foresight.predicted / labels.count
    foresight.predicted = foresight.run = foresight.highest_run = 0.0
    if not least_jump > 0.0:
        return False

    move = sign * (mean_prediction - labels.level) / least_jump
    has_moved = abs(foresight.bias) < _MOST_BIAS and move - foresight.bias > _LEAST_MOVE
    gap = sign * (mean_prediction - labels.sum / labels.count) / least_jump
    foresight.blocks += 1
    foresight.bias += (min(max(gap, -1.0), 1.0) - foresight.bias) / min(foresight.blocks, _BIAS_MEMORY)
    return bool(has_moved and surprise < most_surprise)
