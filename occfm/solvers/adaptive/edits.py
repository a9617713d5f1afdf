"""What has happened to the table's rows besides learning, for whoever keeps a copy of them."""

from dataclasses import dataclass, field

from occfm.kernels.arrays import Floats32, Keys


@dataclass
class Edits:
    """A row that learns from an example is stamped with the clock, and needs no entry here."""

    weight_factors: Floats32
    cell_factors: Floats32
    """What every feature's weights, and every cell, have been multiplied by."""
    keys: list[Keys] = field(default_factory=list)
    """Features whose rows have changed in any other way, or have been evicted."""
