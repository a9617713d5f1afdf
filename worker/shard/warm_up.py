"""Compiles or loads the kernels before a worker joins its group, so that a standby is ready to take over."""

import numpy as np

from occfm.keys import category_key
from occfm.rows import rows_of
from worker.engine.engine import Engine
from worker.engine.records import Events, Labels, StepInput, blobs_of
from worker.engine.settings import EngineSettings

_EXAMPLES = 400
"""Enough for a solver to take its first linear steps."""


def warm_up(settings: EngineSettings) -> None:
    numbers = np.arange(_EXAMPLES)
    ids = blobs_of(str(number).encode() for number in numbers)
    features = rows_of(
        [(category_key("a", str(n % 5)), 1), (category_key("b", str(n % 7)), 1)] for n in numbers
    )
    ones, labels = np.ones(_EXAMPLES), ((numbers % 5 + numbers % 7) % 2).astype(np.float64)
    engine = Engine(settings)
    events = Events(ids, numbers + 1, features, ones, labels, labels)
    delayed = {} if settings.labels.mode == "inline" else {0: Labels(ids, numbers + 1, labels, ones)}
    engine.step(StepInput({0: events}, delayed))
    engine.regret()
