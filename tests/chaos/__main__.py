"""`make chaos`: faults on a loopback broker of its own. It ends by itself, with status 1 on a failure."""

import argparse
import random
import shutil
import signal
import sys
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.measure import data_folder, print_table
from tests.chaos.campaign import run_campaign
from tests.chaos.faults import KINDS
from tests.chaos.volume import why_no_volume
from tests.support.java import why_no_java
from tests.support.stream import frappe


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--rounds", type=int, default=12, help="how often each kind of fault strikes")
    parser.add_argument(
        "--seed", type=int, default=0, help="fixes the stream, and the faults' order and variants"
    )
    parser.add_argument(
        "--kinds", nargs="+", choices=KINDS, default=KINDS, metavar="KIND", help=", ".join(KINDS)
    )
    arguments = parser.parse_args()
    if reason := why_no_java() or why_no_volume():
        sys.exit(f"The harness {reason}.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    kinds = arguments.kinds * arguments.rounds
    random.Random(arguments.seed).shuffle(kinds)

    examples, folder = frappe(data_folder()), Path(tempfile.mkdtemp(prefix="occfm-chaos-"))
    print(f"Logs are in {folder}, which stays if the run fails.", flush=True)
    figures = run_campaign(folder, examples, kinds, arguments.seed, lambda line: print(line, flush=True))
    shutil.rmtree(folder)
    print()
    print_table(["Fault", "Count"], sorted(Counter(kinds).items()))
    print_table(
        [f"Seed {arguments.seed}", "Count"], [(name, f"{count:,}") for name, count in figures.items()]
    )
    print("Each event has one prediction or dead letter, and each label was learned once.")
    print("Every published score, and the final state, equal those of a clean rerun, bit for bit.")


if __name__ == "__main__":
    main()
