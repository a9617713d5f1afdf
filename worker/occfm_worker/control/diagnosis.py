"""Decides what `occfm status` calls a problem, and words its verdict. The limits follow the alerts'."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from occfm_worker.formats.health import Health, OutcomeSums
from occfm_worker.formats.journal import Entry
from occfm_worker.kafka.backlog import Backlog
from occfm_worker.monitoring.figures import LOSS_NAMES, accuracy, duration
from occfm_worker.settings.root import Settings
from occfm_worker.shard.health import PERIOD_S
from occfm_worker.shard.unlearned import ADVICE
from occfm_worker.wording import counted

State = Literal["running", "paused", "stalled", "starting", "unassigned", "stopped"]

_MOST_LAG_S = 60.0
_MOST_DEAD_SHARE = 0.01
_FEWEST_LABELS = 1000
_FEWEST_EXAMPLES = 10_000
_MOST_LOSS_RATIO = 1.02
_MOST_CALIBRATION_RATIO = 1.25
_FEWEST_POSITIVES = 200

_STATE_PROBLEMS: dict[State, str] = {
    "stopped": "has no worker. Start one with `occfm run`",
    "unassigned": "has no worker. Either the group is rebalancing, or the workers run with fewer `shards`",
    "starting": "has a worker, but has not made its first step yet",
    "stalled": "has a worker, but commits nothing. The worker's log says if it is recovering or waiting",
    "paused": "has paused, since most records are bad or its disk is full. The worker's log says which",
}


class ShardFacts(NamedTuple):
    """What Kafka shows of one shard at the time `now_ms`."""

    number: int
    state: State
    host: str | None
    entry: Entry | None
    """The last in its journal."""
    backlogs: list[Backlog]
    now_ms: int

    @property
    def health(self) -> Health | None:
        """As of the last step. Formats 1 and 2 did not journal it."""
        return self.entry.health if self.entry else None

    @property
    def live_health(self) -> Health | None:
        """The health if the shard is making steps, so that what it calls recent still is."""
        return self.health if self.state in ("running", "paused") else None

    @property
    def lag_records(self) -> int:
        return sum(backlog.records for backlog in self.backlogs)

    @property
    def lag_s(self) -> float:
        """The age of the oldest record that waits, or zero."""
        return max((self.age_s(backlog.oldest_ms) or 0.0 for backlog in self.backlogs), default=0.0)

    def age_s(self, time_ms: int | None) -> float | None:
        """How long ago a time was, if it is known."""
        return None if time_ms is None else max(self.now_ms - time_ms, 0) / 1000


def recent_sums(shards: Sequence[ShardFacts]) -> OutcomeSums:
    """The recent outcomes of all the shards that are making steps."""
    return OutcomeSums.total(shard.live_health.recent for shard in shards if shard.live_health)


def lifetime_sums(shards: Sequence[ShardFacts]) -> OutcomeSums:
    """The outcomes of all shards since their first steps."""
    return OutcomeSums.total(shard.health.lifetime for shard in shards if shard.health)


def find_problems(shards: Sequence[ShardFacts], settings: Settings) -> list[str]:
    """A sentence or two for each thing that needs attention."""
    numbers_by_problem: dict[str, list[str]] = {}
    for shard in shards:
        for problem in _shard_problems(shard):
            numbers_by_problem.setdefault(problem, []).append(str(shard.number))
    problems = []
    for problem, numbers in numbers_by_problem.items():
        subject = "Shard" if len(numbers) == 1 else "Each of shards"
        problems.append(f"{subject} {', '.join(numbers)} {problem}.")

    live = [shard.live_health for shard in shards if shard.live_health]
    if live and all(health.period_s >= PERIOD_S and not health.counts.events for health in live):
        problems.append(f"No event has been scored for {duration(PERIOD_S)}.")
    if live and not any(map(_is_warming_up, live)):
        problems += _accuracy_problems(recent_sums(shards), settings)
    return problems


def verdict(shards: Sequence[ShardFacts], problems: Sequence[str], settings: Settings) -> str:
    """The sentence that ends the screen."""
    subject = f"The application {settings.application}"
    if problems:
        return f"{subject} needs attention: it has {counted(len(problems), 'problem')}."
    known = [shard.health for shard in shards if shard.health]
    if len(known) < len(shards):
        return f"{subject} is running, with workers of an older release that report no figures."
    if any(health.frozen for health in known):
        return f"{subject} is running, but learns nothing until `occfm model resume`."
    recent = recent_sums(shards)
    if not recent.examples:
        return f"{subject} is running, and is waiting for outcomes to learn from."
    losses = accuracy(recent, settings.task)["loss"]
    if losses["model"] is None or not losses["constant"] or losses["model"] >= losses["constant"]:
        return f"{subject} is learning, but its recent predictions were no better than a constant."
    gain = 1 - losses["model"] / losses["constant"]
    return f"{subject} is learning: its recent {LOSS_NAMES[settings.task]} is {gain:.1%} below a constant's."


def _shard_problems(shard: ShardFacts) -> Iterator[str]:
    """Each completes a sentence that begins with the shard."""
    if shard.state != "running":
        yield _STATE_PROBLEMS[shard.state]
    elif shard.lag_s > _MOST_LAG_S:
        yield f"is {counted(shard.lag_records, 'record')} and {duration(shard.lag_s)} behind"
    if expired := sum(backlog.expired for backlog in shard.backlogs):
        yield f"has not read {counted(expired, 'record')} that Kafka has deleted. See `occfm check`"
    if shard.health and shard.health.alarms:
        causes = "; ".join(shard.health.alarms)
        yield f"has tripped the guard: {causes}. Roll back, or accept it with `occfm model resume`"
    if shard.live_health:
        yield from _recent_problems(shard.live_health)


def _recent_problems(health: Health) -> Iterator[str]:
    counts = health.counts
    if health.labels_silent:
        yield "gets events but no labels. Check their producer"
    if counts.labels >= _FEWEST_LABELS and not counts.matched:
        yield "gets labels, but none has met its event. Check that both topics carry the same ids"
    if counts.dead_letters > _MOST_DEAD_SHARE * (counts.events + counts.labels):
        yield f"has rejected {counted(counts.dead_letters, 'record')}. `occfm dead-letters list` says why"
    for cause, (what, advice) in ADVICE.items():
        if cause in health.unlearned and cause != "dead_letter":
            yield f"did not learn from all its records: many {what}. {advice}"
    if counts.checkpoint_failures:
        yield "has failed to write a checkpoint. The worker's log says why"


def _is_warming_up(health: Health) -> bool:
    """Whether the recent outcomes may include those of events that an untrained model scored.

    About as many events as are open had been scored by the time that the first outcomes came.
    """
    earlier_examples = health.lifetime.examples - health.recent.examples
    return earlier_examples < health.open_events + _FEWEST_EXAMPLES


def _accuracy_problems(recent: OutcomeSums, settings: Settings) -> Iterator[str]:
    if recent.examples >= _FEWEST_EXAMPLES:
        baselines = {"a constant": recent.constant_loss, "the linear baseline": recent.linear_loss}
        for name, loss in baselines.items():
            if recent.model_loss > _MOST_LOSS_RATIO * loss:
                yield f"The model's recent predictions were worse than those of {name}."
    fewer, more = sorted([recent.predicted, recent.observed])
    if settings.task == "classification" and more > max(_MOST_CALIBRATION_RATIO * fewer, _FEWEST_POSITIVES):
        yield f"The model predicted {recent.predicted:,.0f} positives, and {recent.observed:,.0f} came."
