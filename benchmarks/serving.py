"""The time to score 200 candidates: in the library beside its peers, over HTTP, and while versions change."""

import argparse
import itertools
import json
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import numpy as np
from aiohttp.web import Request, Response
from pydantic_core import from_json
from vowpalwabbit import Workspace

import occfm
from benchmarks import ranking
from benchmarks.measure import print_table
from occfm.scoring.publications import Head
from occfm.scoring.snapshots import DeltaTracker, model_snapshot
from occfm_worker.monitoring.http_server import answering, listen
from occfm_worker.serving.answers import Answer, Counts, Model, versions_of
from occfm_worker.serving.app import Routes
from occfm_worker.serving.server import MOST_CONNECTIONS
from occfm_worker.settings.root import Settings
from occfm_worker.store.folder import Folder
from occfm_worker.store.published import Publications
from tests.support.serving import save_with

REQUESTS, ROUNDS = 300, 7
INTERVAL_S, EVENTS_IN_AN_INTERVAL, REQUESTS_IN_A_SECOND = 2, 20_000, 250

Contender = tuple[Callable[[Any], object], Sequence[Any]]


def costs_us(contenders: Mapping[str, Contender], clock: Callable[[], float]) -> dict[str, float]:
    """The CPU time of a request: the median of rounds, in which the contenders take turns."""
    rounds: dict[str, list[float]] = {name: [] for name in contenders}
    for _, (name, (answer, questions)) in itertools.product(range(ROUNDS), contenders.items()):
        began = clock()
        for question in questions:
            answer(question)
        rounds[name].append(1e6 * (clock() - began) / len(questions))
    return {name: float(np.median(costs)) for name, costs in rounds.items()}


def vw_line(record: ranking.Record, own: Sequence[str]) -> str:
    words = {
        name: f"{name}{':' if isinstance(value, float) else '='}{value}" for name, value in record.items()
    }
    shared = (word for name, word in words.items() if name not in (*own, "clicked"))
    return f"|c {' '.join(shared)} |a {' '.join(words[name] for name in own)}"


def in_the_library(path: Path, scorer: occfm.Scorer, requests: list[Any]) -> None:
    estimator, own = occfm.load(path), list(requests[0][0][0])
    whole = [[context | each for each in candidates] for candidates, context in requests]
    named = [
        [each | {"user": str(each["user"]), "ad": str(each["ad"])} for each in some] for some in whole[:10]
    ]
    np.testing.assert_allclose(scorer.score(*requests[0]), estimator.predict_proba(named[0])[:, 1], atol=1e-5)
    vw = Workspace("--loss_function logistic --link logistic -b 24 -q ca --quiet")
    for each in ranking.impressions(10_000, seed=0):
        vw.learn(f"{2 * each['clicked'] - 1} {vw_line(each, own)}")
    lines = [[vw_line(each, own) for each in some] for some in whole[:20]]
    costs = costs_us(
        {
            "Scorer.score, with a context": (lambda request: scorer.score(*request), requests),
            "Scorer.rerank, choosing 10": (lambda request: scorer.rerank(*request, k=10), requests),
            "Scorer.rerank, ordering all": (lambda request: scorer.rerank(*request), requests),
            "Scorer.score, whole records": (scorer.score, whole[:50]),
            "predict_proba": (estimator.predict_proba, named),
            "Vowpal Wabbit, -q, lines ready": (lambda some: [vw.predict(line) for line in some], lines),
        },
        time.thread_time,
    )
    ours = next(iter(costs.values()))
    print_table(
        ["200 candidates", "CPU time", "Ratio"],
        [[name, f"{cost:,.0f} µs", f"{cost / ours:.1f}"] for name, cost in costs.items()],
    )


class WithAConstant(Routes):
    """`:explain` reads a body as `:predict` does, parses it, and scores nothing."""

    async def _explain(self, request: Request) -> Response:
        def work(body: bytes, model: Model, _: Settings) -> Answer:
            assert from_json(body)
            return Answer({"predictions": [0.5] * ranking.CANDIDATES} | versions_of(model), [Counts(0, 0)])

        return await self._answer(request, work)


def over_http(scorer: occfm.Scorer, requests: list[Any]) -> None:
    app = WithAConstant(Settings(), {"occfm": scorer._source}).app()
    listener = listen("127.0.0.1", 0)
    client = HTTPConnection(*listener.getsockname())
    client.connect()
    client.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    bodies = [json.dumps({"instances": each, "context": context}).encode() for each, context in requests]

    def post(verb: str, body: bytes) -> None:
        client.request("POST", f"/v1/models/occfm:{verb}", body)
        assert (reply := client.getresponse()).status == 200 and reply.read()

    with listener, answering(app, listener, MOST_CONNECTIONS):
        (thread,) = (each for each in threading.enumerate() if each.name == "http")
        costs = costs_us(
            {
                "occfm serve": (lambda body: post("predict", body), bodies),
                "Parsing to dictionaries, and a constant": (lambda body: post("explain", body), bodies),
            },
            lambda: time.clock_gettime(time.pthread_getcpuclockid(thread.ident or 0)),
        )
    ours = costs["occfm serve"]
    print_table(
        ["Over HTTP", "Server's CPU time", "Requests a second, on one core", "Our rate, as a share"],
        [
            [name, f"{cost:,.0f} µs", f"{1e6 / cost:,.0f}", f"{cost / ours:.2f}"]
            for name, cost in costs.items()
        ],
    )


def while_swapping(learner: Any, folder: Path, requests: list[Any], swaps: int) -> None:
    """Intervals with a change take turns with intervals in which the same requests go to a fixed model."""
    store, changes = Publications(Folder(str(folder), {}), "occfm"), DeltaTracker(learner.ensemble)
    reading = ranking.reading()
    for sequence in range(2 + swaps):
        if sequence:
            ranking.teach(learner, ranking.impressions(EVENTS_IN_AN_INTERVAL, seed=sequence))
        state = changes.take() or model_snapshot(learner.ensemble)
        state.values.update({} if sequence else reading, task="classification", time_ms=0, version=sequence)
        store.put("line", sequence, "delta" if sequence else "snapshot", state)

    def announce(sequence: int) -> None:
        store.announce(Head("line", [0], sequence, 0, sequence, 0, 1000 * INTERVAL_S))

    def latencies() -> list[float]:
        began, taken = time.perf_counter(), []
        for number in range(INTERVAL_S * REQUESTS_IN_A_SECOND):
            time.sleep(max(began + number / REQUESTS_IN_A_SECOND - time.perf_counter(), 0))
            asked = time.perf_counter()
            scorer.score(*requests[number % len(requests)])
            taken.append(time.perf_counter() - asked)
        return taken

    announce(1)
    fixed, swapping = [], []
    with occfm.Scorer.follow(folder) as scorer:
        for sequence in range(2, 2 + swaps):
            announce(sequence)
            swapping += latencies()
            while scorer.version != sequence:
                swapping += latencies()
            fixed += latencies()
    print_table(
        ["Scorer.score, by the clock", "Median", "p99", "p99 ratio"],
        [
            [
                name,
                *(f"{1e6 * np.quantile(taken, share):,.0f} µs" for share in (0.5, 0.99)),
                f"{np.quantile(taken, 0.99) / np.quantile(fixed, 0.99):.2f}",
            ]
            for name, taken in (("A fixed model", fixed), (f"A new version every {INTERVAL_S} s", swapping))
        ],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--swaps", type=int, default=12)
    arguments = parser.parse_args()
    learner, requests = ranking.trained(), ranking.requests(REQUESTS)
    print(f"{learner.summary().features:,} features, and {learner.summary().rank} atoms.\n")
    with tempfile.TemporaryDirectory() as scratch:
        save_with(learner, path := Path(scratch, "model.safetensors"), **ranking.reading())
        scorer = occfm.Scorer.load(path)
        in_the_library(path, scorer, requests)
        over_http(scorer, requests)
        if arguments.swaps:
            while_swapping(learner, Path(scratch), requests, arguments.swaps)


if __name__ == "__main__":
    main()
