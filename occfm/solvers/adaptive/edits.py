"""What has happened to the table's rows besides learning, for whoever keeps a copy of them."""

from dataclasses import dataclass, field

from occfm.kernels.arrays import Floats32, Keys


@dataclass
class Edits:
    """A row that learns from an example is stamped with the clock, and needs no entry here."""

    factors: Floats32
    """In the shape of a cell: what every cell has been multiplied by."""
    keys: list[Keys] = field(default_factory=list)
    """Features whose rows have changed in any other way."""
