"""Estimates how long positives take, while most windows are still open.

The window is cut into stages of age. A stage's rate is its positives over the events that have lived through
it, so young events bias nothing. Stages that no event has reached yet continue the decay of the last ones.
"""

import math

import numpy as np

from occfm.kernels.arrays import Record, unsigned
from occfm.kernels.jit import kernel
from occfm_worker.engine.join.open_events.table import STAGE_ENDS, STAGES

DELAYS = np.dtype(
    [
        # The age at which the last stage ends: the window, or more if that may widen.
        ("window_ms", "i8"),
        # Fading counts for each stage: of the events that have lived through it, and of its positives.
        ("events", "f8", (STAGES,)),
        ("positives", "f8", (STAGES,)),
        # What all those positives' labels weigh.
        ("label_weight", "f8"),
        ("mean_label_weight", "f8"),
        # The fraction of a window's positives that has come by each stage's end. Zeros until one has.
        ("arrived", "f8", (STAGES,)),
        # Whether most of that has been seen, and not extrapolated, and how many events were scored before.
        ("is_known", "i8"),
        ("events_before_known", "i8"),
        # When `arrived` was last fitted, and how many more positives may come before the next fit.
        ("fitted_ms", "i8"),
        ("until_fit", "i8"),
    ]
)
"""The estimate and its counts. Checkpoints store these under their names."""

DELAY_QUANTILES = (0.1, 0.25, 0.5, 0.75, 0.9, 0.99)
"""The quantiles of the delay that are reported."""

_WINDOWS_OF_MEMORY = 2.0
_FEWEST_POSITIVES_KEPT = 2000.0
_MOST_BETWEEN_FITS = 256
_KNOWN_FRACTION = 0.95
_KNOWN_POSITIVES = 50.0
_TAIL_STAGES = 12
"""The decay is fitted to ages from an eighth of the greatest."""
_USUAL_DECAY = 8.0
_DECAY_PRIOR = 0.01
"""Until positives say otherwise, delays last an eighth of the window, give or take a factor of five."""
_TAIL_POWER = 4


def quantiles_s(delays: Record) -> dict[float, float] | None:
    """The `DELAY_QUANTILES` of the positives' delay, in seconds. None until a positive has come."""
    if not delays["arrived"][-1]:
        return None
    arrived = np.append(0, delays["arrived"])
    ages_s = np.append(0, STAGE_ENDS) * delays["window_ms"] / 1000
    return dict(zip(DELAY_QUANTILES, np.interp(DELAY_QUANTILES, arrived, ages_s).tolist(), strict=True))


@kernel
def note_positive(delays: Record, delay_ms: int, label_weight: float, now_ms: int, window_ms: int) -> None:
    """Count a positive, and refit when that is due. Its event must have been counted up to its stage."""
    stage = 0
    while stage < STAGES - 1 and delay_ms > STAGE_ENDS[stage] * delays.window_ms:
        stage += 1
    delays.positives[stage] += 1.0
    delays.label_weight += label_weight
    delays.until_fit -= 1
    if delays.until_fit < 0:
        _fit(delays, now_ms, window_ms)


@kernel(inline=True)
def _fit(delays: Record, now_ms: int, window_ms: int) -> None:
    positives = 0.0
    stages_reached = 1
    for stage in range(STAGES):
        positives += delays.positives[stage]
        if delays.events[stage] > 0.0:
            stages_reached = stage + 1
    _estimate_arrived(delays, stages_reached)
    delays.mean_label_weight = delays.label_weight / positives
    if positives >= _KNOWN_POSITIVES and delays.arrived[stages_reached - 1] >= _KNOWN_FRACTION:
        delays.is_known = 1
    delays.until_fit = min(int(positives) // 64, _MOST_BETWEEN_FITS)
    _fade(delays, positives, now_ms, window_ms)


@kernel(inline=True)
def _estimate_arrived(delays: Record, stages_reached: int) -> None:
    """Add up the stages' rates. In the tail, each is shrunk toward a fitted curve."""
    first_of_tail = max(stages_reached - _TAIL_STAGES, 0)
    level, decay = _fit_tail(delays, first_of_tail, stages_reached)
    total = 0.0
    for stage in range(STAGES):
        events = delays.events[stage]
        positives = delays.positives[stage]
        if stage < first_of_tail:
            total += positives / max(events, 1.0)
        else:
            expected = level * _lomax_mass(stage, decay)  # The curve counts for as much as one positive.
            total += expected * (positives + 1.0) / (events * expected + 1.0)
        delays.arrived[stage] = total
    for stage in range(STAGES):
        delays.arrived[stage] /= max(total, 1e-300)


@kernel(inline=True)
def _fade(delays: Record, positives: float, now_ms: int, window_ms: int) -> None:
    """Let the counts fade with the time since the last fit, as long as enough positives remain."""
    windows = max(now_ms - delays.fitted_ms, 0) / max(window_ms, 1)
    kept = max(math.exp(-windows / _WINDOWS_OF_MEMORY), min(_FEWEST_POSITIVES_KEPT / positives, 1.0))
    delays.fitted_ms = max(delays.fitted_ms, now_ms)
    delays.label_weight *= kept
    for stage in range(STAGES):
        delays.events[stage] *= kept
        delays.positives[stage] *= kept


@kernel(inline=True)
def _fit_tail(delays: Record, first: int, stop: int) -> tuple[float, float]:
    """The likeliest level and decay of the rate in the stages `first` to `stop - 1`, by a grid search."""
    best_log_posterior = -math.inf
    best_level = 0.0
    best_decay = 1.0
    for step in range(-12, 36):
        decay = _USUAL_DECAY * 2.0 ** (step / 3)
        log_posterior = -_DECAY_PRIOR * step * step
        positives = 0.0
        exposure = 1e-300
        for stage in range(first, stop):
            mass = _lomax_mass(stage, decay)
            log_posterior += delays.positives[stage] * math.log(mass)
            positives += delays.positives[stage]
            exposure += delays.events[stage] * mass
        log_posterior -= positives * math.log(exposure)
        if log_posterior > best_log_posterior:
            best_log_posterior = log_posterior
            best_level = positives / exposure
            best_decay = decay
    return best_level, best_decay


@kernel
def _lomax_mass(stage: int, decay: float) -> float:
    """A stage's probability under Lomax's distribution: exponential delays whose rate differs by event."""
    start = STAGE_ENDS[unsigned(stage - 1)] if stage else 0.0
    return _lomax_survival(start, decay) - _lomax_survival(STAGE_ENDS[unsigned(stage)], decay)


@kernel(inline=True)
def _lomax_survival(age: float, decay: float) -> float:
    return float((1 + decay * age / _TAIL_POWER) ** -_TAIL_POWER)
