"""How long writing a model of a million features holds up predictions, its bytes, and its restoring."""

import json
import sys
import tempfile
import time
from collections.abc import Callable

import numpy as np

from benchmarks import memory_load as load
from benchmarks.measure import print_table, run_child
from occfm.kernels.arrays import Ints
from occfm_worker.engine.engine import Engine
from occfm_worker.engine.records import StepInput
from occfm_worker.formats.checkpoint import Checkpoint
from occfm_worker.settings.engine import EngineSettings, LabelSettings, ModelSettings
from occfm_worker.settings.store import CheckpointSettings
from occfm_worker.store.store import CheckpointStore
from occfm_worker.store.writer import BackgroundWriter

MODEL_FEATURES = 1_000_000
STEP_EVENTS = 500
STEP_FEATURES = STEP_EVENTS * load.FEATURES
ROUNDS = 3
# With room to spare, the first new feature after a restore makes the table grow: the dearer case.
SETTINGS = EngineSettings(model=ModelSettings(max_features=2_000_000), labels=LabelSettings(window="1s"))


class Traffic:
    """Feeds an engine small steps of labelled events."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.sent = engine.statistics().events

    def step(self, indices: Ints | None = None) -> None:
        events = load.events(self.sent, STEP_EVENTS, indices)
        labels = load.labels(self.sent, STEP_EVENTS)
        self.engine.step(StepInput({0: events}, {0: labels}))
        self.sent += STEP_EVENTS

    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self.sent, 0, {}, SETTINGS.task, "", self.engine.state())

    def longest_gap_ms(self, between_steps: Callable[[], bool]) -> float:
        """The longest time from one step's predictions to the next's, until `between_steps` is true."""
        longest = 0.0
        done = False
        while not done:
            started = time.perf_counter()
            done = between_steps()
            self.step()
            longest = max(longest, time.perf_counter() - started)
        return 1000 * longest


def write(store: CheckpointStore) -> dict[str, float]:
    """The longest gap between steps, in milliseconds, for each way of writing a checkpoint."""
    traffic = Traffic(Engine(SETTINGS))
    writer = BackgroundWriter(store)
    for first in range(0, MODEL_FEATURES, STEP_FEATURES):
        traffic.step(first + np.arange(STEP_FEATURES))
    assert traffic.engine.learner.summary().features == MODEL_FEATURES

    def in_background() -> bool:
        if writer.ready(traffic.engine.state):
            writer.submit(traffic.checkpoint())
        result = writer.poll()
        if isinstance(result, Exception):
            raise result
        return result is not None

    def in_the_loop() -> bool:
        return bool(store.write(traffic.checkpoint()))

    until = time.monotonic() + 3
    return {
        "none": traffic.longest_gap_ms(lambda: time.monotonic() > until),
        "background": max(traffic.longest_gap_ms(in_background) for _ in range(ROUNDS)),
        "loop": traffic.longest_gap_ms(in_the_loop),
    }


def increments(store: CheckpointStore) -> dict[str, float]:
    """The megabytes written for a whole checkpoint and for each after it, up to the next whole one.

    Between two checkpoints, the model learns from a fresh random 1% of its features.
    """
    traffic = Traffic(Engine.restore(SETTINGS, store.load(store.manifests()[0]).parts))
    random = np.random.default_rng(0)
    manifests = [store.write(traffic.checkpoint())]
    while len(manifests) == 1 or not manifests[-1].is_whole:
        traffic.step(random.choice(MODEL_FEATURES, STEP_FEATURES, replace=False))
        manifests.append(store.write(traffic.checkpoint()))
    whole, *later = (manifest.bytes_written / 1e6 for manifest in manifests[:-1])
    started = time.perf_counter()
    Engine.restore(SETTINGS, store.load(manifests[-2]).parts)
    seconds = time.perf_counter() - started
    return {"whole": whole, "count": len(later), "mean": float(np.mean(later)), "seconds": seconds}


def restore(store: CheckpointStore) -> dict[str, float]:
    """The time and the peak memory to restore the newest checkpoint, and then to learn new features."""
    warming = Traffic(Engine(SETTINGS))
    for _ in range(20):  # Loads the kernels, which are no part of the model.
        warming.step()
    del warming
    load.reset_peak()
    before = load.memory_mb("VmRSS")
    started = time.perf_counter()
    manifest = store.manifests()[0]
    traffic = Traffic(Engine.restore(SETTINGS, store.load(manifest).parts))
    seconds = time.perf_counter() - started
    restored = load.memory_mb("VmHWM") - before
    traffic.step(MODEL_FEATURES + np.arange(STEP_FEATURES))
    grown = load.memory_mb("VmHWM") - before
    return {"size": manifest.bytes / 1e6, "seconds": seconds, "restored": restored, "grown": grown}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        gaps, memory, written = (
            json.loads(run_child([sys.executable, "-m", "benchmarks.checkpoint", part, folder]).output)
            for part in ("write", "restore", "increments")
        )
    size = memory["size"]
    print(
        f"{MODEL_FEATURES:,} features: a checkpoint of {size:.0f} MB, restored in {memory['seconds']:.1f} s\n"
    )
    print_table(
        ["Checkpoint", f"Longest gap between steps of {STEP_EVENTS} events"],
        [
            ["none", f"{gaps['none']:.0f} ms"],
            [f"in the background, worst of {ROUNDS}", f"{gaps['background']:.0f} ms"],
            ["written in the loop instead", f"{gaps['loop']:.0f} ms"],
        ],
    )
    count, mean, whole = written["count"], written["mean"], written["whole"]
    print_table(
        [
            f"With {STEP_FEATURES / MODEL_FEATURES:.0%} of the features changed each time",
            "MB",
            "Of a whole one",
        ],
        [
            [name, f"{megabytes:.1f}", f"{megabytes / whole:.3f}"]
            for name, megabytes in (
                ("a whole checkpoint", whole),
                (f"each of the next {count}", mean),
                ("the mean of all those", (whole + count * mean) / (count + 1)),
            )
        ],
    )
    print(f"The last increment is restored in {written['seconds']:.1f} s.\n")
    print_table(
        ["Peak memory", "MB", "Times the size"],
        [
            [name, f"{memory[key]:.0f}", f"{memory[key] / size:.2f}"]
            for key, name in (("restored", "restoring"), ("grown", "then learning new features"))
        ],
    )


if __name__ == "__main__":
    if len(sys.argv) == 3:
        part = {"write": write, "restore": restore, "increments": increments}[sys.argv[1]]
        # Whole checkpoints take the longest to write.
        whole_interval = {} if part is increments else {"whole_interval": "0s"}
        settings = CheckpointSettings.model_validate({"store": sys.argv[2], **whole_interval})
        print(json.dumps(part(CheckpointStore(settings, "benchmark", 0))))
    else:
        main()
