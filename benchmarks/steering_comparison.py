"""How often the comparison of a challenger with the model errs, and how long it takes to find a true gain."""

import math
from collections.abc import Callable, Iterator
from statistics import median
from unittest.mock import patch

import numpy as np
from scipy.signal import lfilter

from benchmarks.measure import print_table
from occfm.kernels.arrays import Floats
from occfm.solvers.losses import losses, probabilities
from occfm_worker.engine.engine import Engine
from occfm_worker.engine.monitors.comparison import Comparison
from occfm_worker.engine.records import FIRST_CANDIDATE, MODEL, StepInput
from occfm_worker.settings.engine import EngineSettings
from tests.support.streams import table_of

_LOOK_EVERY = 500
_GAIN = 0.02


def _wandering(random: np.random.Generator, count: int, memory: int) -> Floats:
    """A series of variance 1, and correlated over about `memory` steps."""
    kept = 1 - 1 / memory
    burn_in = 5 * memory
    values: Floats = lfilter([(1 - kept**2) ** 0.5], [1, -kept], random.normal(size=burn_in + count))
    return values[burn_in:]


def noisy_drift(seed: int, count: int, memory: int) -> Floats:
    """Differences in loss with a mean of zero: a wandering effect, under noise three times as large."""
    random = np.random.default_rng(seed)
    return _wandering(random, count, memory) + 3 * random.normal(size=count)


def _twins(seed: int, count: int, memory: int) -> Floats:
    """Each of two models ignores one of two features, whose effects wander alike. So neither is better."""
    random = np.random.default_rng(seed)
    columns = {name: random.integers(2, size=count) for name in ("a", "b")}
    score = sum(
        (2 * column - 1) * (0.6 + 0.4 * _wandering(random, count, memory)) for column in columns.values()
    )
    labels = (random.random(count) < 1 / (1 + np.exp(1 - score))).astype(float)
    inline = {"mode": "inline", "window": "0s"}
    twins = {"labels": inline, "model": {"ignore": ["a"]}, "challengers": {"twin": {"ignore": ["b"]}}}
    engine = Engine(EngineSettings.model_validate(twins))
    scores = engine.step(StepInput({0: table_of(columns, labels)}, {})).scores
    lost = losses("classification", scores, labels[:, None])
    return lost[:, FIRST_CANDIDATE] - lost[:, MODEL]


def true_gain(seed: int, count: int, memory: int, rate: float) -> Floats:
    """Differences in loss for a challenger that knows a feature which the model lacks, and so gains 2%.

    The feature's effect is steady if `memory` is 1. Otherwise it wanders by half its size.
    """
    random = np.random.default_rng(seed)
    base = math.log(rate / (1 - rate))
    effects = random.choice([-1.0, 1.0], count)
    if memory > 1:
        effects *= 1 + 0.5 * _wandering(random, count, memory)
    # To second order, knowing an effect on the log-odds saves half its variance times p(1 - p).
    entropy = float(losses("classification", np.array([base]), np.array([rate]))[0])
    scores = base + effects / effects.std() * math.sqrt(2 * _GAIN * entropy / (rate * (1 - rate)))
    chances = probabilities(scores)
    labels = (random.random(count) < chances).astype(float)
    constant = np.full(count, math.log(chances.mean() / (1 - chances.mean())))
    return losses("classification", scores, labels) - losses("classification", constant, labels)


def first_finding(differences: Floats) -> float:
    """After how many examples the 95% interval first excludes zero. Infinity if it never does."""
    comparison = Comparison(0)
    for part in np.split(differences, len(differences) // _LOOK_EVERY):
        comparison.update(np.zeros(len(part), np.int64), np.ones(len(part)), np.zeros(len(part)), part)
        standing = comparison.standing()
        if abs(standing.difference) > (standing.radius() or math.inf):
            return standing.examples
    return math.inf


def false_alarm_rate(
    runs: int, examples: int, memory: int, differences: Callable[[int, int, int], Floats] = noisy_drift
) -> tuple[float, float]:
    """The fraction of runs in which the interval ever excludes zero, and that for ±1.96 standard errors."""
    ours = naive = 0
    counts = np.arange(_LOOK_EVERY, examples + 1, _LOOK_EVERY)
    for seed in range(runs):
        gaps = differences(seed, examples, memory)
        ours += first_finding(gaps) < math.inf
        naive += bool((np.abs(gaps.cumsum()[counts - 1]) > 1.96 * gaps.std() * counts**0.5).any())
    return ours / runs, naive / runs


def _gain_lines(runs: int) -> Iterator[list[str]]:
    for rate in (0.25, 0.01):
        for kind, memory in (("steady", 1), ("wandering", 1000)):
            findings = []
            hasty_findings = []
            for seed in range(runs):
                differences = true_gain(seed, 200_000, memory, rate)
                findings.append(first_finding(differences))
                with patch("occfm_worker.engine.monitors.comparison._FEWEST_EXAMPLES", 1000):
                    hasty_findings.append(first_finding(differences))
            yield [f"{rate:.0%}", kind, f"{median(findings):,.0f}", f"{median(hasty_findings):,.0f}"]


def print_false_alarms(runs: int) -> None:
    """Print how often two equally good models are told apart."""
    lines = []
    for memory in (1, 100, 1000, 3000, 10_000):
        rates = false_alarm_rate(runs, 100_000, memory, _twins)
        lines.append([f"{memory:,}", *(f"{rate:.1%}" for rate in rates)])
    print_table(["Effects last, in examples", "`occfm model compare`", "±1.96 standard errors"], lines)


def print_gains(runs: int) -> None:
    """Print the median count of examples until a challenger with a true gain is found better."""
    print_table(["Positives", "The gain is", "Examples to find it", "With no wait"], _gain_lines(runs))
