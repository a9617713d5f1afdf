"""A kernel that the warm-up misses is compiled in the middle of a step, while predictions wait."""

import subprocess
import sys

import pytest

from tests.support.java import CHECKOUT

# In a process of its own, since other tests have already loaded kernels into this one.
SCRIPT = """
import gc
import sys
import numpy as np
from occfm.features.keys import category_key, index_key
from occfm.features.rows import rows_of
from occfm.kernels.jit import Kernel
from occfm_worker.engine.records import Events, Labels, StepInput, blobs_of
from occfm_worker.settings.root import Settings
from occfm_worker.formats.journaled_settings import JournaledSettings
from occfm_worker.shard.state import ShardState
from occfm_worker.shard.warm_up import warm_up

settings = Settings(task=sys.argv[1], shards=2, model={"max_features": 2000})
warm_up(settings)
random, count = np.random.default_rng(0), 3000
rows = rows_of(
    [(category_key("c", str(value)), 1.0) for value in random.integers(5000, size=20)] + [(index_key(1), n)]
    for n in range(count)
)
ids, times = blobs_of(b"%d" % n for n in range(count)), 10**12 + np.arange(count)
ones, unknown = np.ones(count), np.full(count, np.nan)
rows.tags[rows.keys >> np.uint64(62) == 3] = 0
events = Events(ids, times, rows, ones, unknown, unknown).named_by(lambda row: {})
labels = Labels(ids, times + 5, random.integers(2, size=count).astype(float), ones)
kernels = [each for each in gc.get_objects() if type(each) is Kernel]
loaded = {kernel: len(kernel.dispatcher.signatures) for kernel in kernels}
engine, peer = (ShardState(number, JournaledSettings.of(settings)).engine for number in range(2))
for part in (np.arange(count // 2), np.arange(count // 2, count)):
    partitions = {0: events.take(part[::2]), 1: events.take(part[1::2])}
    engine.step(StepInput(partitions, {0: labels.take(part[part >= 100] - 100)}))
    peer.learner.merge(0, engine.learner.take_delta())
engine.regret(), engine.state()
kernels = [each for each in gc.get_objects() if type(each) is Kernel]
late = [kernel.__name__ for kernel in kernels if len(kernel.dispatcher.signatures) > loaded.get(kernel, 0)]
print(engine.statistics().model.evictions > 0, *late)
"""

LISTS = """
import gc
from occfm.kernels.jit import Kernel
from occfm_worker.engine.engine import Engine
from occfm_worker.engine.records import StepInput
from occfm_worker.settings.root import Settings
from occfm_worker.shard.warm_up import warm_up
from tests.engine.test_lists import listed

settings = Settings(labels={"mode": "inline"}, input={"features": {"group": "request"}})
events = listed(100, shown=2, ends_are_known=False)
warm_up(settings)
loaded = {each: len(each.dispatcher.signatures) for each in gc.get_objects() if type(each) is Kernel}
engine = Engine(settings)
for part in (events.slice(0, 201), events.slice(201, 400)):
    engine.step(StepInput({0: part}, {}))
late = [each.__name__ for each in loaded if len(each.dispatcher.signatures) > loaded[each]]
print(engine.learned > 0, *late)
"""


# Lists that carry their labels share one of the processes, since starting a third would take long.
@pytest.mark.parametrize(
    ("task", "scripts"),
    [("classification", [LISTS, SCRIPT]), ("regression", [SCRIPT])],
    ids=["with lists", "alone"],
)
def test_wide_events_on_several_partitions_and_lists_need_no_further_kernel(task, scripts):
    command = [sys.executable, "-c", "".join(scripts), task]
    done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True)
    assert done.stdout.split() == ["True"] * len(scripts), done.stderr
