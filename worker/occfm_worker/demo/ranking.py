"""`occfm demo --ranking`: two workers that each learn only from what their own model chose to show."""

import json
import math
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from confluent_kafka import Producer

from occfm.scoring.publications import HEAD, home_of
from occfm.scoring.scorer import Scorer
from occfm_worker.demo.broker import MockCluster
from occfm_worker.demo.market import REQUESTS_A_ROUND, Market, Request, Tally
from occfm_worker.demo.settings import demo_settings
from occfm_worker.errors import UsageError, WorkerError
from occfm_worker.kafka.clients import producer_config
from occfm_worker.service import Worker
from occfm_worker.settings.input import InputSettings
from occfm_worker.settings.root import Settings

EXPLORING, GREEDY, RANDOM, BEST = "exploring", "greedy", "random", "best possible"

_USUAL_ROUNDS = 200
_MOST_ROUNDS = 100_000
_POLL_S = 0.005
_LOOP_SETTINGS = ("labels.mode=inline", "publish.interval=50ms")
_MAPPING = {
    "framing": "json",
    "explode": "shown",
    "id": ["request", "shown.product"],
    "fields": ["shopper", "region", "shown.product", "shown.department"],
    "position": "@index",
    "label": "shown.clicked",
}


class RankingDemo:
    """Sends the same shoppers to a ranker that explores and to one that does not.

    `events` is the number of products that each may show in all.
    """

    def __init__(self, events: int | None, overrides: Sequence[str]) -> None:
        events_a_round = REQUESTS_A_ROUND * Market.places
        if events and events > _MOST_ROUNDS * events_a_round:
            raise UsageError(f"with --ranking, --events can be {_MOST_ROUNDS * events_a_round:,} at most")
        self.market = Market(math.ceil(events / events_a_round) if events else _USUAL_ROUNDS)
        self.settings = demo_settings("classification", 0, [*_LOOP_SETTINGS, *overrides])
        if self.settings.labels.mode != "inline":
            raise UsageError("with --ranking, the demo sets `labels.mode` itself")
        self.tallies = {name: Tally(self.market) for name in (EXPLORING, GREEDY, RANDOM, BEST)}
        self.rounds = 0
        """How many have been played."""

    def run(self, on_round: Callable[[], None], stop: threading.Event) -> None:
        """Plays every round, or until `stop` is set."""
        with ExitStack() as stack:
            cluster = stack.enter_context(MockCluster())
            store = stack.enter_context(tempfile.TemporaryDirectory(prefix="occfm-demo-"))
            loops = {
                name: stack.enter_context(_Loop(self._settings_of(name, cluster, store), cluster, stop))
                for name in (EXPLORING, GREEDY)
            }
            while self.rounds < self.market.rounds:
                scorers = {name: loop.scorer_once_caught_up() for name, loop in loops.items()}
                if stop.is_set():
                    return
                requests = self.market.requests(self.rounds)
                # Both rank before either worker has work, which would compete for the interpreter.
                logs = {
                    name: self._serve(name, scorer, requests) for name, scorer in scorers.items() if scorer
                }
                for name, messages in logs.items():
                    loops[name].log(messages)
                self._play_yardsticks(requests)
                self.rounds += 1
                on_round()

    def clicks(self, name: str) -> list[int]:
        """A ranker's clicks in each round so far."""
        return list(self.tallies[name].clicks[: self.rounds].tolist())

    def to_json(self) -> dict[str, Any]:
        """The object that `--json` prints."""
        rankers = {
            name: {
                "clicks": sum(self.clicks(name)),
                "clicks_by_round": self.clicks(name),
                "best_new_products_tried": tally.best_new_tried[0],
            }
            for name, tally in self.tallies.items()
        }
        return {
            "generated": True,
            "requests": self.rounds * REQUESTS_A_ROUND,
            "best_new_products": len(self.market.best_new_products()),
            "rankers": rankers,
        }

    def _serve(self, name: str, scorer: Scorer, requests: list[Request]) -> list[dict[str, Any]]:
        """Does what a shop's service would: ranks, shows, and returns a message for each request."""
        messages = []
        for number, request in enumerate(requests, self.rounds * REQUESTS_A_ROUND):
            order = scorer.rerank(
                request.candidates, request.context, self.market.places, name == EXPLORING, seed=number
            ).order
            clicks = self.tallies[name].show(self.rounds, request, order)
            shown = [
                {**request.candidates[index], "clicked": clicked}
                for index, clicked in zip(order, clicks.tolist(), strict=True)
            ]
            messages.append({"request": number, **request.context, "shown": shown})
        return messages

    def _play_yardsticks(self, requests: list[Request]) -> None:
        places = self.market.places
        for request in requests:
            self.tallies[RANDOM].show(self.rounds, request, np.arange(places))  # Candidates come shuffled.
            self.tallies[BEST].show(self.rounds, request, np.argsort(-request.chances)[:places])

    def _settings_of(self, name: str, cluster: MockCluster, store: str) -> Settings:
        settings = self.settings
        return settings.model_copy(
            update={
                "application": f"{settings.application}-{name}",
                "kafka": cluster.kafka,
                "input": InputSettings.model_validate({"features": _MAPPING}),
                "checkpoint": settings.checkpoint.model_copy(update={"store": store}),
            }
        )


class _Loop(ExitStack):
    """A context in which a worker learns from a topic, and a `Scorer` follows the model that it publishes."""

    def __init__(self, settings: Settings, cluster: MockCluster, stop: threading.Event) -> None:
        super().__init__()
        self._settings = settings
        self._stop = stop
        self._events = 0
        self._scorer: Scorer | None = None
        cluster.create_topics(name for name in asdict(settings.topic_names).values() if isinstance(name, str))
        self._producer = Producer(producer_config(settings.kafka))
        self.callback(self._producer.close)
        self._worker = Worker(settings)
        stop_worker = threading.Event()
        thread = self.enter_context(ThreadPoolExecutor(1, "worker"))
        self.callback(stop_worker.set)
        self._running = thread.submit(self._worker.run, stop_worker)

    def log(self, messages: list[dict[str, Any]]) -> None:
        """Sends messages to the worker's topic. They go to one partition, which keeps their order."""
        for message in messages:
            self._producer.produce(self._settings.topic_names.features, json.dumps(message), partition=0)
            self._events += len(message["shown"])
        self._producer.poll(0)

    def scorer_once_caught_up(self) -> Scorer | None:
        """Waits for a model that has learned all that was logged, so that every run gives the same clicks.

        A real service would not wait. Returns None if the demo is stopped meanwhile.
        """
        while not self._stop.is_set():
            if self._running.done():
                self._running.result()
                raise WorkerError("the worker ended before the demo did")
            if self._has_caught_up():
                return self._scorer
            time.sleep(_POLL_S)
        return None

    def _has_caught_up(self) -> bool:
        status = self._worker.status.shards.get(0)
        if status is None or status.statistics is None:
            return False
        if status.dead_letters:
            raise WorkerError(f"the worker refused the demo's records: {', '.join(status.dead_letters)}")
        if status.statistics.events < self._events:
            return False
        if self._scorer is None:
            store, application = self._settings.checkpoint.store, self._settings.application
            if not Path(store, home_of(application), HEAD).exists():
                return False  # `follow` would wait too, but with a warning.
            self._scorer = self.enter_context(Scorer.follow(store, application))
        return (self._scorer.version or 0) >= status.version
