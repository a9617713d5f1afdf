"""The engine's memory: a million pending events, ten million events in all, and an outage of the labels."""

import itertools
import json
import sys

from benchmarks import memory_load as load
from benchmarks.measure import print_table, run_child
from occfm_worker.engine.engine import Engine
from occfm_worker.engine.records import StepInput
from occfm_worker.settings.engine import EngineSettings, LabelSettings

MILLION = 1_000_000
STEP_EVENTS = 10_000
LABEL_DELAY = 50_000
MARKS = (1, 2, 4, 6, 8, 10)
"""In millions of events."""

# Events come 10,000 a second, so a window of 100 s holds a million. Each case has its
# settings, whether labels come, and its millions of events.
CASES = {
    "labels 5 s late, window 20 s": (LabelSettings(window="20s"), True, 10),
    "no labels, window 100 s": (LabelSettings(window="100s"), False, 4),
    "no labels, window 1 h, max_pending 1,000,000": (
        LabelSettings(window="1h", max_pending=MILLION),
        False,
        4,
    ),
}


def drive(engine: Engine, start: int, stop: int, with_labels: bool) -> None:
    for first in range(start, stop, STEP_EVENTS):
        late = first - LABEL_DELAY
        labels = {0: load.labels(late, STEP_EVENTS, LABEL_DELAY)} if with_labels and late >= 0 else {}
        engine.step(StepInput({0: load.events(first, STEP_EVENTS)}, labels))


def measure(case: str) -> dict[str, list[float]]:
    settings, with_labels, millions = CASES[case]
    drive(Engine(EngineSettings(labels=settings)), 0, LABEL_DELAY + STEP_EVENTS, True)  # Loads the kernels.
    engine, before = Engine(EngineSettings(labels=settings)), load.memory_mb("VmRSS")
    peaks, pending = [], []
    for start, stop in itertools.pairwise((0, *MARKS[: MARKS.index(millions) + 1])):
        load.reset_peak()
        drive(engine, start * MILLION, stop * MILLION, with_labels)
        peaks.append(load.memory_mb("VmHWM") - before)
        pending.append(engine.statistics().pending)
    return {"peaks": peaks, "pending": pending}


def main() -> None:
    print("Peak MB above an idle engine, in the stretch up to each count of events of 20 features.")
    print("Targets: under 500 MB with a million pending, and flat.\n")
    rows = []
    for case in CASES:
        result = json.loads(run_child([sys.executable, "-m", "benchmarks.memory", case]).output)
        peaks = [f"{peak:.0f}" for peak in result["peaks"]]
        rows.append([case, f"{max(result['pending']):,}", *peaks, *[""] * (len(MARKS) - len(peaks))])
    print_table(["Case", "Most pending", *(f"{mark}M" for mark in MARKS)], rows)


if __name__ == "__main__":
    if len(sys.argv) == 2:
        print(json.dumps(measure(sys.argv[1])))
    else:
        main()
