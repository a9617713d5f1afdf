"""Shortens the first run: a second process compiles the solver into numba's cache, and this one the rest."""

import json
import os
import subprocess
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING

import numpy as np

from occfm.features.keys import index_key
from occfm.features.rows import rows_of
from occfm.solvers.learner import Options, in_order
from occfm.solvers.registry import new_learner

if TYPE_CHECKING:
    from occfm_worker.settings.root import Settings

_EXAMPLES = 400


def compile_kernels(settings: "Settings") -> None:
    """Only saves time. Whatever the helper fails to do is done when the worker first needs it."""
    from occfm_worker.shard.warm_up import warm_up

    if (os.cpu_count() or 1) < 2:
        return
    options = json.dumps(asdict(settings.model.options(settings.task)))
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-P", "-m", __name__, options]
    with subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as helper:
        try:
            warm_up(
                settings.model_copy(update={"model": settings.model.model_copy(update={"solver": "linear"})})
            )
            helper.wait()
        finally:
            helper.kill()


def _exercise_solver(options: Options) -> None:
    numbers = np.arange(_EXAMPLES)
    rows = rows_of([(index_key(n % 5), 1), (index_key(5 + n % 7), 1)] for n in numbers.tolist())
    learner = new_learner(options)
    learner.run(rows, in_order(((numbers % 5 + numbers % 7) % 2).astype(np.float64)))
    learner.predict(rows, scaled=True)


if __name__ == "__main__":
    _exercise_solver(Options(**json.loads(sys.argv[1])))
