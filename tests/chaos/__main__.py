"""`make chaos`: faults on a loopback cluster of its own. It ends by itself, with status 1 on a failure."""

import argparse
import math
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from benchmarks.measure import data_folder, print_table
from occfm_worker.shard.state import MERGE_DELTA
from tests.chaos.audit import audit, gather
from tests.chaos.campaign import STEP_MS, Campaign
from tests.chaos.faults import KINDS
from tests.chaos.operations import reshard_and_replay
from tests.chaos.volume import why_no_volume
from tests.support.apicurio import any_registry
from tests.support.java import why_no_java
from tests.support.stream import frappe


def figures(campaign, evidence, learned):
    entries = [entry for journal in evidence.journals for entry in journal]
    recoveries = campaign.fleet.recoveries()
    return {
        "Workers killed": campaign.fleet.kills,
        "Recoveries completed": len(recoveries) - len(evidence.journals),
        "Steps that they repeated": sum(recoveries),
        "Steps committed": len(entries),
        "Deltas merged": sum(action.do == MERGE_DELTA for entry in entries for action in entry.actions),
        "Commands": len(evidence.commands),
        "Steps under new settings": sum(bool(entry.settings) for entry in entries) - len(evidence.journals),
        "Predictions": len(evidence.predictions),
        "Dead letters": len(evidence.letters),
        "Examples learned": len(learned),
    }


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="how often each kind of fault strikes")
    parser.add_argument(
        "--seed", type=int, default=0, help="fixes the stream, and the faults' order and variants"
    )
    parser.add_argument(
        "--kinds", nargs="+", choices=KINDS, default=KINDS, metavar="KIND", help=", ".join(KINDS)
    )
    parser.add_argument("--minutes", type=float, default=math.inf, help="begin no fault after this long")
    parser.add_argument("--step-ms", type=int, default=STEP_MS, help="longer steps take less CPU time")
    arguments = parser.parse_args()
    if reason := why_no_java() or why_no_volume():
        sys.exit(f"The harness {reason}.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    kinds = arguments.kinds * arguments.rounds
    random.Random(arguments.seed).shuffle(kinds)

    examples = frappe(data_folder())
    folder = Path(tempfile.mkdtemp(prefix="occfm-chaos-"))
    print(f"Logs are in {folder}, which stays if the run fails.", flush=True)
    began_s = time.monotonic()
    with (
        any_registry() as registry,
        Campaign(folder, registry, examples, arguments.seed, arguments.step_ms) as campaign,
    ):
        kinds = campaign.run(kinds, lambda line: print(line, flush=True), 60 * arguments.minutes)
        evidence = gather(campaign.deployment)
        counts = figures(campaign, evidence, audit(evidence, campaign.traffic))
        counts = {"Faults": len(kinds), **counts, "Seconds": round(time.monotonic() - began_s)}
        print()
        print_table(["Fault", "Count"], sorted(Counter(kinds).items()))
        print_table([f"Seed {arguments.seed}", "Count"], [(name, f"{n:,}") for name, n in counts.items()])
        print("Each event has one prediction or dead letter, and was learned once when its window closed.")
        print(
            "Every published score, and the final states, equal those of a clean rerun, bit for bit.",
            flush=True,
        )
        kills = reshard_and_replay(campaign)
        print(f"Shards went to 3 and back through {kills} kills, and replayed dead letters were scored once.")
        campaign.replace_features_topic()
        print(
            "A features topic that was created again stopped the workers, and --accept-gap repeated nothing."
        )
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
