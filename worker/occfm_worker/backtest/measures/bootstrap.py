"""Intervals for differences in loss, by the circular block bootstrap.

Neighbouring examples share users, campaigns and a model that has barely moved, so resampling them one by one
would give intervals that are far too narrow. Whole stretches of the stream are resampled instead.
"""

import math

import numpy as np

from occfm.kernels.arrays import Floats

CONFIDENCE = 0.95
FEWEST_EXAMPLES = 400
"""Below this there are under 20 blocks, too few for an interval to keep its promise."""
FEWEST_LISTS = 30

_MOST_BLOCKS = 100
_MOST_BUCKETS = 1024
_RESAMPLES = 2000


def resampled_means(examples: int, weight: Floats, loss: Floats) -> Floats | None:
    """Each candidate's mean loss in each resample, in the shape (resamples, candidates).

    `weight` and `loss` are the buckets' sums, of the shapes (buckets,) and (buckets, candidates).
    All candidates get the same resamples, so that differences between columns are paired. The seed is fixed.
    With too few examples, the result is None.
    """
    if examples < FEWEST_EXAMPLES:
        return None
    return _resampled(min(_MOST_BLOCKS, math.isqrt(examples)), weight, loss)


def resampled_list_means(values: Floats) -> Floats | None:
    """The same for the means of columns that have a row for each list. A list is never split."""
    lists = len(values)
    if lists < FEWEST_LISTS:
        return None
    starts = np.arange(0, lists, math.ceil(lists / _MOST_BUCKETS))
    sizes = np.diff(starts, append=lists).astype(float)
    return _resampled(_MOST_BLOCKS, sizes, np.add.reduceat(values, starts))


def _resampled(blocks: int, weight: Floats, loss: Floats) -> Floats:
    buckets = len(weight)
    block_length = math.ceil(buckets / blocks)
    sums = np.column_stack([weight, loss])

    # Row b sums the block that starts at bucket b. Past the stream's end, a block goes on at its start.
    block_sums = sums.copy()
    for shift in range(1, block_length):
        block_sums += np.roll(sums, -shift, axis=0)

    blocks_in_a_resample = round(buckets / block_length)
    block_starts = np.random.default_rng(0).integers(buckets, size=(blocks_in_a_resample, _RESAMPLES))
    totals = np.zeros((_RESAMPLES, sums.shape[1]))
    for starts in block_starts:
        totals += block_sums.take(starts, axis=0)
    with_weight = totals[totals[:, 0] > 0]
    return with_weight[:, 1:] / with_weight[:, :1]


def interval(resampled: Floats) -> tuple[float, float]:
    """The central interval that holds `CONFIDENCE` of a statistic's values, of the shape (resamples,)."""
    low, high = np.quantile(resampled, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    return float(low), float(high)
