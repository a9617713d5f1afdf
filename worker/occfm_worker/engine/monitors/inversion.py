"""Finds labels that run against their predictions: the higher the prediction, the lower the label.

A bad day raises all labels and keeps their order, so this tells it from inverted labels even where the mean
label cannot.
"""

import math

import numpy as np

from occfm.kernels.arrays import Record
from occfm.kernels.jit import kernel

INVERSION = np.dtype(
    [
        # Of the block that is filling: the count, the means, and the sums of products of deviations.
        ("count", "f8"),
        ("mean_label", "f8"),
        ("mean_score", "f8"),
        ("label_square", "f8"),
        ("score_square", "f8"),
        ("product", "f8"),
        # The usual correlation within a block, and the count of blocks that it was learned from.
        ("usual", "f8"),
        ("blocks", "i8"),
        # A cumulative sum of negative correlations in standard errors, and the last block end before it rose.
        ("evidence", "f8"),
        ("good_until", "i8"),
        # The first alarm: when it came, or zero, and the usual correlation then.
        ("alarm_at", "i8"),
        ("before", "f8"),
    ]
)
"""The correlation of labels with scores. Checkpoints store its bytes."""

# These three are in standard errors of a block's correlation.
_TOLERANCE = 0.5
_MOST_FROM_ONE_BLOCK = 4.0
_ENOUGH_EVIDENCE = 12.0

_FEWEST_BLOCKS = 8
_MEMORY = 64


@kernel(inline=True)
def add_pair(inversion: Record, label: float, score: float) -> None:
    """Add a label and its score to the block that is filling, by Welford's method."""
    inversion.count += 1.0
    share = 1.0 / inversion.count
    label_deviation = label - inversion.mean_label
    score_deviation = score - inversion.mean_score
    inversion.mean_label += share * label_deviation
    inversion.mean_score += share * score_deviation
    inversion.label_square += label_deviation * (label - inversion.mean_label)
    inversion.score_square += score_deviation * (score - inversion.mean_score)
    inversion.product += label_deviation * (score - inversion.mean_score)


@kernel
def close_inversion(inversion: Record, may_alarm: bool, now: int) -> None:
    """End the block that is filling, and raise an alarm dated `now` if the evidence is enough."""
    spread = math.sqrt(inversion.label_square) * math.sqrt(inversion.score_square)
    correlation = inversion.product / spread if spread > 0.0 else 0.0
    standard_error = 1.0 / math.sqrt(inversion.count)
    inversion.count = inversion.mean_label = inversion.mean_score = 0.0
    inversion.label_square = inversion.score_square = inversion.product = 0.0
    if inversion.alarm_at:
        return

    # Scores that never said anything about the labels cannot be contradicted.
    if may_alarm and inversion.blocks >= _FEWEST_BLOCKS and inversion.usual > standard_error:
        against = min(-correlation / standard_error, _MOST_FROM_ONE_BLOCK)
        inversion.evidence = max(inversion.evidence + against - _TOLERANCE, 0.0)
    else:
        inversion.evidence = 0.0
    if inversion.evidence == 0.0:
        inversion.good_until = now
        inversion.blocks += 1
        inversion.usual += (correlation - inversion.usual) / min(inversion.blocks, _MEMORY)
    elif inversion.evidence >= _ENOUGH_EVIDENCE:
        inversion.alarm_at = now
        inversion.before = inversion.usual
