"""A prediction that waits for its label."""

from dataclasses import dataclass, field
from typing import Any

from occfm.features.rows import Rows
from occfm.kernels.arrays import Bytes
from occfm.solvers.adaptive.migrations import SNAPSHOT_BYTES_IN_FORMAT_2, upgraded_snapshots


@dataclass(frozen=True, eq=False)
class Forecast:
    """A prediction with its event's features, so that only the label is needed later. It can be pickled."""

    prediction: float
    """The estimate, or the probability of the positive class."""
    _rows: Rows = field(repr=False)
    _receipt: Bytes = field(repr=False)
    """The prediction snapshot. Stored pickles have it under this name."""

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        rows = attributes["_rows"]
        if rows.tags is None:  # Format 2 had none.
            vars(self)["_rows"] = Rows.of_keys(rows.bounds, rows.keys, rows.values)
        snapshot = attributes["_receipt"]
        if snapshot.shape[1] in SNAPSHOT_BYTES_IN_FORMAT_2:
            vars(self)["_receipt"] = upgraded_snapshots(snapshot)
