"""Importing this loads what a worker would load as it starts. Only the process that forks them does so."""

import importlib
import os

from tests.support.s3 import CLIENT_ENVIRONMENT

# As `occfm` itself does before it loads numpy.
for variable in ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"):
    os.environ[variable] = "1"
os.environ.update(CLIENT_ENVIRONMENT)

for module in ("tests.chaos.forked", "occfm_worker.service", "confluent_kafka.schema_registry"):
    importlib.import_module(module)

from occfm_worker.settings.root import Settings  # noqa: E402
from occfm_worker.shard.warm_up import warm_up, warm_up_solver  # noqa: E402

settings = Settings(
    shards=2,
    labels={"mode": "implicit"},
    challengers={"rival": {"rank": 2, "ignore": ["numeric"]}},
    metrics={"segments": ["categorical.group"]},
    publish={"interval": "2s"},
)
warm_up_solver(settings.model.options(settings.task))
warm_up(settings)
