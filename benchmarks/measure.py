"""What the benchmarks share: the cost of a call or of a child process, and a table to print."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent

# Linux starts a child's peak memory at its parent's, so a small go-between starts and measures the command.
_GO_BETWEEN = """
import os, subprocess, sys
_, status, usage = os.wait4(subprocess.Popen(sys.argv[2:]).pid, 0)
with open(sys.argv[1], "w") as report:
    print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss, file=report)
sys.stderr.flush()
os._exit(os.waitstatus_to_exitcode(status) & 255)
"""


class Cost(NamedTuple):
    cpu_seconds: float
    """User and system time, over all threads."""
    wall_seconds: float
    peak_mib: float
    output: str


def run_child(command: Sequence[str | Path]) -> Cost:
    """Run a command from the project's root, and return its cost and its standard output."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "usage")
        started = time.perf_counter()
        done = subprocess.run(
            [sys.executable, "-S", "-c", _GO_BETWEEN, report, *command],
            cwd=ROOT,
            capture_output=True,
            text=True,
        )
        wall_seconds = time.perf_counter() - started
        if done.returncode != 0:
            raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{done.stderr}")
        cpu_seconds, peak = map(float, report.read_text().split())
    return Cost(cpu_seconds, wall_seconds, peak / (2**20 if sys.platform == "darwin" else 2**10), done.stdout)


def cpu_seconds(work: Callable[[], object], repeats: int = 1) -> float:
    """The least CPU time that this process spends on a call."""
    times = []
    for _ in range(repeats):
        started = time.process_time()
        work()
        times.append(time.process_time() - started)
    return min(times)


def data_folder() -> Path:
    """The folder of real data sets, which `OCCFM_TEST_DATA` names."""
    folder = Path(os.environ.get("OCCFM_TEST_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        raise SystemExit(f"no data at {folder}: set OCCFM_TEST_DATA to the folder of the data sets")
    return folder.resolve()


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print Markdown that is also easy to read in a terminal. Format numbers before passing them."""
    lines = [[str(cell) for cell in line] for line in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    for line in lines:
        print("| " + " | ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)) + " |")
    print(flush=True)
