"""The settings that decide what a step computes. The journal records every change to them."""

import re
from datetime import timedelta
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import ConfigDict, Field, ValidationInfo, field_validator

from occfm.solvers.learner import Options, Task
from occfm_worker.settings.section import Duration, DurationOrAuto, Section, Texts

MODEL = "model"
LINEAR = "linear"
_RESERVED_NAMES = (MODEL, LINEAR, "constant", "incumbent", "id", "time", "label", "weight")
"""No challenger may have these: they name other predictors, and columns of a backtest's predictions."""
_MAX_CHALLENGERS = 16
DEFAULT = "default"
"""Stands for None, which TOML lacks, so that a challenger can unset what it inherits from `[model]`."""


class ModelSettings(Section):
    """`[model]`: which learner to run, and its hyperparameters."""

    solver: Literal["adaptive", "hedged", "ocg", "ogd", "ftrl", "fm", "linear"] = "adaptive"
    """The [learning algorithm](solvers.md). `adaptive` needs no tuning. `hedged` adds a regret bound against
    every factorization machine. `ocg` is the published algorithm, and `ogd`, `ftrl`, `fm` and `linear` are
    for comparison."""
    radius: Annotated[float, Field(gt=0)] | Literal["auto"] = "auto"
    """The [bound](solvers.md#the-radius) on the nuclear norm of the model's matrix of weights. `auto` lets
    the solver choose."""
    rank: int | None = Field(None, ge=0, le=1024)
    """The most factors that the model keeps. `adaptive` is an ensemble, and keeps this many for each of its
    members."""
    eta: float | None = Field(None, gt=0)
    """The learning rate. `adaptive` has none."""
    block: int | None = Field(None, ge=1)
    """How many examples `ocg`, `ogd` and `ftrl` gather for each update of the model."""
    max_features: int = Field(1_000_000, ge=16)
    """The most features that the model keeps. Past it, those unused for longest are evicted."""
    max_pairs: int = Field(20_000_000, ge=1)
    """The most pairs of features that a solver keeps gradients for. At this limit `ocg` stops with an error,
    and `hedged` ignores new pairs."""
    min_labels: int = Field(1000, ge=0)
    """Predictions are flagged `warming_up` until the model has learned this many examples."""
    warm_start: str | None = None
    """A model file (path or URL) to begin from. It is read only at a shard's very first start."""
    ignore: Texts = ()
    """The names of fields that the model is not to use. A name covers the fields within it too."""

    @field_validator("rank", "eta", "block", mode="before")
    @classmethod
    def _unset(cls, raw: object) -> object:
        return None if raw == DEFAULT else raw

    def options(self, task: Task) -> Options:
        """These settings as the library's options for a learner."""
        return Options(task=task, **{key: getattr(self, key) for key in LEARNING if key != "ignore"})

    def learning(self) -> dict[str, Any]:
        """The value of each setting in `LEARNING`."""
        return {key: getattr(self, key) for key in LEARNING}


LEARNING = tuple(key for key in ModelSettings.model_fields if key not in ("min_labels", "warm_start"))
"""The settings that belong to a learner, and go with it when it is promoted."""
M = TypeVar("M", bound=ModelSettings)


class ChallengerSettings(ModelSettings):
    """`[challengers.NAME]`: a learner that runs beside the model, and publishes nothing until promoted."""

    model_config = ConfigDict(serialize_by_alias=True)

    start_from: Literal["model", "scratch"] = Field("model", alias="from")
    """What it begins as: `model`, a copy of the model where the solver allows, or `scratch`, untrained."""
    promote: Literal["manual", "auto"] = "manual"
    """With `auto` it is promoted once it is clearly better than the model."""


class GuardSettings(Section):
    """`[guard]`: the response to signs of a bug upstream."""

    action: Literal["alert", "freeze", "off"] = "alert"
    """What happens when [the stream looks broken](../guides/steering.md#the-guard). `alert` logs the cause
    and pins the last good model for a rollback. `freeze` also stops learning. `off` does not watch."""


class SegmentSettings(Section):
    """The part of `[metrics]` that the engine acts on."""

    segments: Texts = Field((), max_length=16)
    """Categorical features, such as the country, for each value of which loss and calibration are measured.
    """
    max_segment_values: int = Field(100, ge=1, le=10_000)
    """How many values of each segment are measured separately. Values that appear later count as `other`."""


class ExplainSettings(Section):
    """`[explain]`: what a model keeps in order to explain its scores."""

    names: int = Field(0, ge=0, le=100_000)
    """The model keeps the values of this many of its most frequent features, such as `country=NZ`, for
    `occfm model show`. They are then in clear in checkpoints and model files. Above 0, a backtest's export
    keeps all values."""


SHORTEST_AUTO_WINDOW = timedelta(minutes=10)


class LabelSettings(Section):
    """`[labels]`: how labels are joined to events, and when they are learned."""

    mode: Literal["explicit", "implicit", "inline"] = "explicit"
    """`explicit`: every outcome gets a label. `implicit`: only positives do, and an event with no label is a
    negative. `inline`: each event carries its own label."""
    window: DurationOrAuto = "auto"
    """How long, in event time, an event waits for its label, or a label for its event. `auto`
    [follows the labels' delays](label-join.md#the-windows-length), from 10 minutes up."""
    learn: Literal["at_close", "early"] = "at_close"
    """When `implicit` mode learns from an event. `at_close` waits until its window closes.
    [`early`](../guides/slow-conversions.md) begins sooner, and corrects for the positives that are still to
    come. Use it if the window is much longer than the usual delay of a label."""
    idle: Duration = timedelta(minutes=5)
    """Windows stay open for a label partition that may be lagging, until it has been empty for this long. A
    longer gap between labels while events flow counts as [an outage](label-join.md#when-labels-stop)."""
    max_pending: int = Field(100_000_000, ge=10)
    """The most records that a shard's join holds: open events, labels that wait for their event, and ids kept
    to detect duplicates. Near this limit, only a sample of new ones is kept."""
    negative_rate: float = Field(1.0, gt=0, le=1)
    """The fraction of negatives to learn from. They are weighted up, so probabilities stay calibrated."""
    seed: int = Field(0, ge=0, lt=2**63)
    """The random seed for sampling negatives."""

    @property
    def least_window(self) -> timedelta:
        """The window that is set, or the shortest that `auto` can be."""
        return SHORTEST_AUTO_WINDOW if self.window == "auto" else self.window

    @property
    def follows_delays(self) -> bool:
        """Whether the join chooses the window. In `inline` mode no label has a delay."""
        return self.window == "auto" and self.mode != "inline"

    @property
    def learns_early(self) -> bool:
        """Whether events are learned before their window closes. Only `implicit` mode has that choice."""
        return self.mode == "implicit" and self.learn == "early"


class EngineSettings(Section):
    """All the settings that the engine needs."""

    task: Task = "classification"
    """`classification` or `regression`."""
    model: ModelSettings = ModelSettings()
    labels: LabelSettings = LabelSettings()
    challengers: dict[str, ChallengerSettings] = Field(default_factory=dict, max_length=_MAX_CHALLENGERS)
    """Other [learners to try](../guides/steering.md#challengers) on the same stream. Each is a table
    `[challengers.NAME]`, which takes any key of `[model]`. It may also have `from = "scratch"`, to begin
    untrained, and `promote = "auto"`, to replace the model once it is clearly better."""
    guard: GuardSettings = GuardSettings()
    metrics: SegmentSettings = SegmentSettings()
    explain: ExplainSettings = ExplainSettings()

    def learners(self) -> dict[str, Any]:
        """The settings of the model and the challengers, which a promotion changes, as JSON values."""
        return self.model_dump(mode="json", include={"model", "challengers"})

    def promoted(self, name: str) -> Self:
        """These settings after a promotion, in which the model and a challenger change places."""
        challenger = self.challengers[name]
        new_model = self.model.model_copy(update=challenger.learning())
        new_challenger = challenger.model_copy(update=self.model.learning())
        return self.model_copy(
            update={"model": new_model, "challengers": self.challengers | {name: new_challenger}}
        )

    def under_promotions(self, before: "EngineSettings", in_force: "EngineSettings") -> Self:
        """Apply to these settings the promotions that turned the earlier file `before` into `in_force`.

        A learner's setting that has not been edited since `before` keeps its value from `in_force`. So a
        promotion lasts, whether or not the settings file is brought into line with it.
        """

        def with_promotions(now: M, was: ModelSettings, running: ModelSettings) -> M:
            unedited = [key for key in LEARNING if getattr(now, key) == getattr(was, key)]
            return now.model_copy(update={key: getattr(running, key) for key in unedited})

        model = with_promotions(self.model, before.model, in_force.model)
        challengers = dict(self.challengers)
        for name, now in self.challengers.items():
            if name in before.challengers:
                challengers[name] = with_promotions(now, before.challengers[name], in_force.challengers[name])
        return self.model_copy(update={"model": model, "challengers": challengers})

    @field_validator("challengers", mode="before")
    @classmethod
    def _complete_challengers(cls, raw: object, info: ValidationInfo) -> object:
        """Fill each challenger's table with the model's settings. From `--set`, a key is `NAME.KEY`."""
        if not isinstance(raw, dict):
            return raw
        model = info.data.get("model", ModelSettings())
        tables: dict[str, Any] = {}
        for path, value in raw.items():
            name, dot, key = path.partition(".")
            if name in _RESERVED_NAMES or not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,39}", name):
                raise ValueError(
                    f"{name!r} cannot be a challenger's name: use up to 40 letters, digits, - and _, "
                    f"and none of {', '.join(_RESERVED_NAMES)}"
                )
            own = {key: value} if dot else value
            if isinstance(own, dict):
                tables[name] = tables.get(name, model.learning()) | own
            else:  # Already validated, or left for validation to refuse.
                tables[name] = own
        return tables
