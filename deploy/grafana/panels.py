"""What the dashboard shows: panels grouped by question, in the order in which to ask them."""

from collections.abc import Callable
from typing import NamedTuple


class Panel(NamedTuple):
    """A graph or a single figure of the dashboard."""

    title: str
    description: str
    unit: str
    queries: dict[str, str]
    """Each PromQL expression, by the template of its legend."""
    limits: tuple[tuple[float | None, str], ...] = ()
    """Colours, each from a value upward. A panel that has them shows one figure, and the others a graph."""
    only_with: str = ""
    """The setup, such as classification, without which the panel has no data."""


APPLICATION = 'application="$application"'
SHARDS = f'{APPLICATION}, shard=~"$shard"'


def series(name: str, *matchers: str) -> str:
    """Select a metric for the application and the shards that the viewer has chosen."""
    return f"occfm_{name}{{{', '.join((SHARDS, *matchers))}}}"


def total(expression: str, by: str = "") -> str:
    """Sum an expression, separately for the labels in `by` if there are any."""
    return f"sum by ({by}) ({expression})" if by else f"sum({expression})"


def per_second(counter: str, by: str = "") -> str:
    """The rate of a counter, summed over the shards."""
    return total(f"rate({series(counter)}[$__rate_interval])", by)


def increase(counter: str, *matchers: str, by: str = "") -> str:
    """How much a counter has grown over the chosen window, summed over the shards."""
    return total(f"increase({series(counter, *matchers)}[$window])", by)


def change(gauge: str, *matchers: str, by: str = "") -> str:
    """Like `increase`, for a sum that can fall, which `increase` would take for a reset."""
    return total(f"delta({series(gauge, *matchers)}[$window])", by)


def current(gauge: str, by: str = "shard") -> str:
    """A gauge's value for each shard. Just after a shard moves, two workers have it, and `max` keeps one."""
    return f"max by ({by}) ({series(gauge)})"


def of_workers(expression: str) -> str:
    """Limit a `process_*` metric, which has no `application` label, to this application's workers."""
    return f"{expression} and on (job, instance) occfm_info{{{APPLICATION}}}"


def served(counter: str, by: str = "") -> str:
    """The rate of a counter of `occfm serve`, whose series have no `shard` label."""
    return total(f"rate(occfm_serve_{counter}{{{APPLICATION}}}[$__rate_interval])", by)


def ratio(numerator: str, denominator: str) -> str:
    """Divide by a single total. Where that is zero, the graph has a gap."""
    return f"{numerator} / on () group_left () ({denominator} > 0)"


def quantiles(histogram: str, rate: Callable[[str, str], str] = per_second) -> dict[str, str]:
    """The queries for the 50th, 90th and 99th percentile of a histogram."""
    buckets = rate(f"{histogram}_bucket", "le")
    return {f"p{percent}": f"histogram_quantile({percent / 100}, {buckets})" for percent in (50, 90, 99)}


MODEL = 'predictor="model"'
OTHERS = 'predictor!="model"'
RUNNING = series("shard_phase", 'phase="running"')
RECENT_PREDICTED = total(series("recent_predicted"), "range")
RECENT_OBSERVED = total(series("recent_observed"), "range")
SEGMENT_WEIGHT = increase("segment_weight_total", by="segment, value")
SEGMENT_ERROR = change("lifetime_segment_error", by="segment, value")
CHECKPOINT_AGE = f"time() - ({current('checkpoint_timestamp_seconds')} > 0)"

# fmt: off
QUESTIONS: dict[str, tuple[Panel, ...]] = {
    "Is it running?": (
        Panel("Shards running", "The fraction of shards that are running: not recovering, paused or stalled.",
              "percentunit",
              {"running": f"(sum(max by (shard) ({RUNNING})) or vector(0)) "
                          f"/ (count({current('shard_assigned')}) or vector(1))"},
              ((None, "red"), (1, "green"))),
        Panel("Standbys", "Workers with no shard, ready to take one over.", "none",
              {"standbys": f'sum(occfm_worker_state{{{APPLICATION}, state="standby"}})'}, ((None, "blue"),)),
        Panel("Outages", "How many of the broker, the registry and the store are out of reach.", "none",
              {"outages": f"sum(max by (system) (occfm_outage{{{APPLICATION}}}))"},
              ((None, "green"), (1, "red"))),
        Panel("Frozen shards", "Shards that score but do not learn, after `occfm model freeze`.", "none",
              {"frozen": total(current("model_frozen"))}, ((None, "green"), (1, "orange"))),
        Panel("Guards tripped", "Shards whose stream looks broken. The log has the cause.", "none",
              {"tripped": total(current("guard_tripped"))}, ((None, "green"), (1, "red"))),
        Panel("Throughput", "Committed records a second. An example is an event with its outcome.", "cps",
              {"predictions": per_second("predictions_total"), "labels": per_second("labels_total"),
               "examples": per_second("examples_total"), "learned": per_second("learned_examples_total")}),
        Panel("Dead letters", "Rejected records a second, with each reason that occurs.", "cps",
              {"all": per_second("dead_letters_total"),
               "{{reason}}": f"{per_second('dead_letters_total', 'reason')} > 0"}),
        Panel("Trouble", "Repeated calls, aborted transactions and recoveries over the window.", "short",
              {"{{system}} retries": increase("retries_total", by="system"),
               "aborted transactions": increase("aborted_transactions_total"),
               "recoveries": f"sum(changes(({current('shard_start_timestamp_seconds')})"
                             "[$window:$__interval]))"}),
    ),
    "Is it current?": (
        Panel("Lag in time", "The age of the oldest record that no committed step has taken.", "s",
              {"{{input}}": current("lag_seconds", "input")}),
        Panel("Lag in records", "Offsets on the broker that no committed step has taken.", "short",
              {"{{input}}": total(current("lag_records", "shard, input"), "input")}),
        Panel("Prediction latency", "From an event's own time to the commit of its prediction.", "s",
              quantiles("prediction_latency_seconds")),
        Panel("CPU", "Cores that each worker uses. Lag at a full core calls for more shards.", "short",
              {"{{instance}}": of_workers("rate(process_cpu_seconds_total[$__rate_interval])")}),
    ),
    "Is the join healthy?": (
        Panel("Skipped records", "Records a second that `where` or an empty array leaves out.", "cps",
              {"{{input}}": per_second("skipped_records_total", "input")}),
        Panel("Join outcomes", "Records a second, for each outcome that occurs.", "cps",
              {"{{outcome}}": f"{per_second('join_outcomes_total', 'outcome')} > 0"}),
        Panel("Label delay", "From an event to its label. The p99 should lie within the label window.", "s",
              quantiles("label_delay_seconds")),
        Panel("Label window",
              "How long an event waits for its label. Unless `labels.window` is set, it follows the delays.",
              "s", {"shard {{shard}}": current("label_window_seconds")}),
        Panel("Learned delay",
              "The delay within which each fraction of the positives comes, as early learning estimates it. "
              "Unlike the label delay, it allows for the positives that are still to come.", "s",
              {"{{share}}": current("learned_delay_seconds", "share")}, only_with="early learning"),
        Panel("Join occupancy",
              "What the join holds, as a fraction of `labels.max_pending`. Near it, only a sample is kept.",
              "percentunit",
              {"shard {{shard}}": f"{current('pending_records')} / {current('pending_records_limit')}"}),
        Panel("Open events", "Events that wait for their outcome.", "short",
              {"shard {{shard}}": current("open_events")}),
    ),
    "Does it beat the baselines?": (
        Panel("Loss", "Mean log loss or squared error over the window, with each challenger's.", "none",
              {"{{predictor}}": ratio(increase("loss_total", by="predictor"),
                                      increase("example_weight_total"))}),
        Panel("Gain over the others",
              "The fraction of the linear baseline's loss, and of each challenger's, that the model saves. "
              "`occfm model compare` says whether it is chance.", "percentunit",
              {"{{predictor}}": f"1 - {increase('loss_total', MODEL)} / on () group_right () "
                                f"({increase('loss_total', OTHERS, by='predictor')} > 0)"}),
        Panel("Regret for each example",
              "Lifetime loss minus each comparator's. Below zero the model wins. Against `hindsight`, "
              "today's model on all the past, it is normally above zero and falling.", "none",
              {"{{comparator}}": ratio(total(current("regret", "shard, comparator"), "comparator"),
                                       total(current("lifetime_weight")))}),
        Panel("AUC", "How well the recent examples are ranked. 0.5 is chance.", "none",
              {"shard {{shard}}": current("recent_auc")}, only_with="classification"),
        Panel("AUC within lists",
              "How well the items of each recent list are ranked, with position held fixed. 0.5 is chance.",
              "none", {"shard {{shard}}": current("recent_group_auc")}, only_with="lists"),
    ),
    "Is it calibrated?": (
        Panel("Predicted and observed", "The mean prediction and the mean label over the window.", "none",
              {name: ratio(change(f"lifetime_{name}"), change("lifetime_weight"))
               for name in ("predicted", "observed")}),
        Panel("Calibration by predicted probability",
              "Predicted over observed positives among the recent examples, for each range of probability "
              "that has over 20 of either. Above 1 the model predicts too much.", "none",
              {"{{range}}": f"{RECENT_PREDICTED} / clamp_min({RECENT_OBSERVED}, 1) "
                            f"and ({RECENT_PREDICTED} > 20 or {RECENT_OBSERVED} > 20)"},
              only_with="classification"),
    ),
    "Does it serve every segment?": (
        Panel("Worst calibration",
              "The mean prediction less the mean label, for the ten values of `metrics.segments` where the "
              "sums differ most.", "none",
              {"{{segment}} = {{value}}": f"({SEGMENT_ERROR}) / ({SEGMENT_WEIGHT} > 0) "
                                          f"and topk(10, abs({SEGMENT_ERROR}))"}),
        Panel("Loss by segment", "The mean loss of the ten values with the most examples.", "none",
              {"{{segment}} = {{value}}": f"{increase('segment_loss_total', by='segment, value')} "
                                          f"/ topk(10, {SEGMENT_WEIGHT} > 0)"}),
    ),
    "Is the checkpoint fresh?": (
        Panel("Checkpoint age", "Recovery repeats every step since the newest checkpoint.", "s",
              {"shard {{shard}}": CHECKPOINT_AGE,
               "interval": f"max({series('checkpoint_interval_seconds')})"}),
        Panel("Checkpoint size", "The model and the open events, old and new.", "bytes",
              {"shard {{shard}}": current("checkpoint_size_bytes")}),
        Panel("Checkpoint writes", "Checkpoints written, and attempts that failed, over the window.", "short",
              {"written": increase("checkpoints_total"), "failed": increase("checkpoint_failures_total")}),
    ),
    "Is the served model fresh?": (
        Panel("Served model's age", "For each `occfm serve`: the time since the worker last had its model.",
              "s", {"{{instance}}": f"occfm_serve_model_age_seconds{{{APPLICATION}}}",
                    "interval": f"max(occfm_serve_publish_interval_seconds{{{APPLICATION}}})"}),
        Panel("Requests", "Requests a second for scores, with each status that occurs.", "reqps",
              {"all": served("requests_total"), "{{code}}": f"{served('requests_total', 'code')} > 0"}),
        Panel("Request latency", "From a request's headers to its answer.", "s",
              quantiles("request_duration_seconds", served)),
        Panel("Unknown features",
              "The fraction of the requests' features that the model does not know. It is high if their "
              "records differ from those of the features topic.", "percentunit",
              {"unknown": ratio(served("unknown_features_total"), served("features_total"))}),
    ),
    "The model": (
        Panel("Version", "The number of the last committed step. It only rises.", "none",
              {"shard {{shard}}": current("model_version")}),
        Panel("Features", "Features in the model, and those evicted over the window.", "short",
              {"shard {{shard}}": current("model_features"), "evicted": increase("model_evictions_total")}),
        Panel("Rank", "Factors in the model's matrix.", "none", {"shard {{shard}}": current("model_rank")}),
        Panel("Nuclear norm and radius", "The bound on the model's norm, and its limit.", "short",
              {"norm, shard {{shard}}": current("model_nuclear_norm"),
               "radius, shard {{shard}}": current("model_radius")}),
        Panel("Merges", "Model deltas from other shards, merged over the window.", "short",
              {"shard {{shard}}": increase("merges_total", by="shard")}),
        Panel("Memory", "Each worker's resident memory.", "bytes",
              {"{{instance}}": of_workers("process_resident_memory_bytes")}),
    ),
}
# fmt: on
