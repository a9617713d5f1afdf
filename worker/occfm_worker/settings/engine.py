"""The settings that decide what a step computes. The journal records every change to them."""

from datetime import timedelta
from typing import Annotated, Literal

from pydantic import Field

from occfm.solvers.learner import Options, Task
from occfm_worker.settings.section import Duration, Section


class ModelSettings(Section):
    solver: Literal["adaptive", "hedged", "ocg", "ogd", "ftrl", "fm", "linear"] = "adaptive"
    """`adaptive`; `hedged`, which adds a regret bound against every matrix; or `ocg`, the published
    algorithm. The others are baselines for backtests."""
    radius: Annotated[float, Field(gt=0)] | Literal["auto"] = "auto"
    """The bound δ on the nuclear norm of the model's matrix. `auto` lets the solver choose."""
    rank: int | None = Field(None, ge=0, le=1024)
    """The most factors that the model keeps (for `adaptive`, each of its members)."""
    eta: float | None = Field(None, gt=0)
    """The learning rate η. `adaptive` has none."""
    block: int | None = Field(None, ge=1)
    """Examples for each linear step of `ocg`."""
    max_features: int = Field(1_000_000, ge=16)
    """Past this many features, those unused for longest are evicted."""
    max_pairs: int = Field(20_000_000, ge=1)
    """`ocg` stops when its gradient sum has this many entries. `hedged` does without further pairs."""
    min_labels: int = Field(1000, ge=0)
    """Predictions are flagged `warming_up` until the model has learned this many examples."""
    warm_start: str | None = None
    """A model file (path or URL) to begin from. Read only when the shard has no history."""

    def options(self, task: Task) -> Options:
        return Options(task=task, **self.model_dump(exclude={"min_labels", "warm_start"}))


class LabelSettings(Section):
    mode: Literal["explicit", "implicit", "inline"] = "explicit"
    """`explicit`: every outcome has a label. `implicit`: only positives do. `inline`: events carry theirs."""
    window: Duration = timedelta(minutes=10)
    """How long, in event time, an event waits for its label, or a label for its event."""
    learn: Literal["at_close", "early"] = "at_close"
    """When `implicit` mode learns. `early` does not wait for the window, and corrects for the positives that
    are still to come. Use it where the window is long beside their usual delay."""
    idle: Duration = timedelta(minutes=5)
    """A label partition that is empty for this long stops holding windows open. In `implicit` mode, a longer
    gap between labels while events flow counts as an outage."""
    max_pending: int = Field(2_000_000, ge=10)
    """The most events, early labels and remembered ids that a shard holds. Near it, a sample is admitted."""
    negative_rate: float = Field(1.0, gt=0, le=1)
    """The share of negatives to learn from. They are weighted up, so probabilities stay calibrated."""
    seed: int = Field(0, ge=0, lt=2**63)
    """Seeds the choice of negatives."""

    @property
    def learns_early(self) -> bool:
        """The other modes learn each label as it comes anyway."""
        return self.mode == "implicit" and self.learn == "early"


class EngineSettings(Section):
    task: Task = "classification"
    """`classification` or `regression`."""
    model: ModelSettings = ModelSettings()
    labels: LabelSettings = LabelSettings()
