"""A prior for each field, learned from the stream: useless fields fade, and useful ids are learned fast.

A field has two **scales**. One multiplies every member's prior variance for the field's weights, and the
other that for its entries in the atoms. With p the prior and H the curvature met, a parameter is about
θ = N / (1/p + H), so

    ∂θ/∂ log p = θ / (1 + pH)

That gives the slope of the mix's loss in the logarithm of each scale, which AdaGrad follows. An example is
scored before it is learned, so this is the loss on unseen labels, and a field of noise cannot flatter it.

A feature keeps the scales that it last learned under, and `rescaling` brings it up to date at its next step.
"""

import math

import numpy as np

from occfm.features.example import Example
from occfm.features.keys import BIN, CATEGORY, INDEXED, kind_of
from occfm.features.tags import UNKNOWN
from occfm.kernels.arrays import Floats32, Ints, Record, unsigned
from occfm.kernels.jit import kernel
from occfm.kernels.lanes import Lanes
from occfm.storage.checked import require, require_within

OF_WEIGHTS, OF_ATOMS = range(2)
"""The two scales."""

MOST_FIELDS = 256
COMMON = 0
"""The number that all indexed features share, with those whose field is unknown or came after the most."""
_PLACES = 2 * MOST_FIELDS

FIELDS = np.dtype(
    [
        # Each field's `field_id`. A number, its bins and a category of the same name are three fields.
        ("ids", "i8", (MOST_FIELDS,)),
        # A hash table of the fields' numbers. Zero is an empty place.
        ("places", "u1", (_PLACES,)),
        # The count of fields that have a number of their own, which begin at 1.
        ("count", "i8"),
        ("scales", "f4", (MOST_FIELDS, 2)),
        # The slopes since the scales last moved, and a fading sum of the squares of earlier ones.
        ("slopes", "f4", (MOST_FIELDS, 2)),
        ("slope_squares", "f4", (MOST_FIELDS, 2)),
        # How many different features each field has had.
        ("values", "i8", (MOST_FIELDS,)),
        # A fading count of each field's features in the examples, and of the examples themselves.
        ("sightings", "f8", (MOST_FIELDS,)),
        ("examples", "f8"),
        # The curvature of the examples since the scales last moved.
        ("evidence", "f8"),
    ]
)

FADED = 0.4
"""A field whose scale of weights is below this has begun to fade."""

_EXAMPLES_A_STEP = 8
_SIGHTINGS_KEPT = 1.0 - _EXAMPLES_A_STEP / 8192
_FIRST_SCALES = (0.7, 0.5)
"""Of a categorical field. They are low, since what noise has taught takes long to undo."""
_RATES = (0.3, 0.2)
_LARGEST_SCALES = (100.0, 4.0)
_SMALLEST_SCALE = 1e-3
_LEAST_FOR_ATOMS = 0.7
"""As a share of the weights' scale. Young atoms are mostly noise, and a field that matters must not give up
its interactions before they have been learned."""
_PRIOR_SLOPE_SQUARE = 0.5
_COMMON_SLOPE_SQUARE = 100.0
"""The members already span the priors that all features might share, so that scale moves only slowly."""
_EVIDENCE_REMEMBERED = 20_000.0
"""AdaGrad forgets by curvature and not by examples, so it holds steady where positives are rare."""


def start_fields(fields: Record) -> None:
    """Give every field the members' own priors."""
    fields["scales"] = 1.0
    fields["slope_squares"][COMMON] = _COMMON_SLOPE_SQUARE


def check_fields(fields: Record) -> None:
    """Raise `CorruptFile` unless kernels can use a restored record."""
    require_within("count", fields["count"], 0, MOST_FIELDS)
    require(np.count_nonzero(fields["places"]) == fields["count"], "the fields do not match their places")
    require((fields["scales"] > 0).all(), "a field's prior is not positive")


@kernel(inline=True)
def field_id(key: np.uint64, tag: np.uint32) -> int:
    """What tells a feature's field from the others: its kind and its tag. It is zero if it has no field."""
    kind = kind_of(key)
    is_bin_of_index = kind == BIN and key >> np.uint64(61) == 0
    if kind == INDEXED or is_bin_of_index or tag == UNKNOWN:
        return 0
    return kind << 32 | int(np.int64(tag))


@kernel(inline=True)
def _place_of(fields: Record, wanted: int) -> int:
    """Where the field with this id is in the hash table, or would go."""
    place = (wanted + (wanted >> 30)) & (_PLACES - 1)
    while fields.places[place] and fields.ids[fields.places[place]] != wanted:
        place = (place + 1) & (_PLACES - 1)
    return place


@kernel(inline=True)
def _field_of(fields: Record, key: np.uint64, tag: np.uint32) -> int:
    """The number of a feature's field. A new field gets the next, while there is one."""
    wanted = field_id(key, tag)
    if wanted == 0:
        return COMMON
    number = int(np.int64(fields.places[_place_of(fields, wanted)]))
    if number or fields.count == MOST_FIELDS - 1:
        return number
    return _add_field(fields, wanted)


@kernel
def _add_field(fields: Record, new_id: int) -> int:
    fields.count += 1
    fields.places[_place_of(fields, new_id)] = fields.count
    fields.ids[fields.count] = new_id
    if new_id >> 32 == CATEGORY:
        fields.scales[fields.count, OF_WEIGHTS] = _FIRST_SCALES[OF_WEIGHTS]
        fields.scales[fields.count, OF_ATOMS] = _FIRST_SCALES[OF_ATOMS]
    return int(fields.count)


@kernel(inline=True)
def find_fields(fields: Record, learned_under: Floats32, example: Example, size: int, numbers: Ints) -> None:
    """Fill `numbers` with the field of each of the example's features, which must all have rows."""
    for at in range(size):
        field = numbers[at] = _field_of(fields, example.keys[at], example.tags[at])
        fields.sightings[unsigned(field)] += 1.0
        row = unsigned(example.rows[at])
        if learned_under[row, OF_WEIGHTS] == 0.0:
            fields.values[field] += 1
            learned_under[row, OF_WEIGHTS] = fields.scales[field, OF_WEIGHTS]
            learned_under[row, OF_ATOMS] = fields.scales[field, OF_ATOMS]
    fields.examples += 1.0


@kernel(inline=True)
def rescaling(old_scale: float, scale: float, prior_share: Lanes) -> Lanes:
    """What turns a parameter that was learned under `old_scale` into one learned under `scale`.

    `prior_share` is 1 / (1 + pH), with the prior p as `scale` has made it.
    """
    return 1.0 + (scale / old_scale - np.float32(1.0)) * prior_share


@kernel(inline=True)
def update_scales(fields: Record, examples: int, evidence: float) -> None:
    """Move the scales down their slopes, once in every few examples."""
    fields.evidence += evidence
    if examples % _EXAMPLES_A_STEP:
        return
    kept = 1.0 / (1.0 + fields.evidence / _EVIDENCE_REMEMBERED)
    fields.evidence = 0.0
    fields.examples *= _SIGHTINGS_KEPT
    for field in range(fields.count + 1):
        fields.sightings[field] *= _SIGHTINGS_KEPT
        for part in range(2):
            slope = fields.slopes[field, part]
            fields.slopes[field, part] = 0.0
            squares = fields.slope_squares[field, part] = kept * fields.slope_squares[field, part] + slope**2
            step = -_RATES[part] * slope / math.sqrt(_PRIOR_SLOPE_SQUARE + squares)
            scale = fields.scales[field, part] * (1.0 + step * (1.0 + 0.5 * step))  # About exp(step).
            fields.scales[field, part] = max(_SMALLEST_SCALE, min(scale, _LARGEST_SCALES[part]))
        least = _LEAST_FOR_ATOMS * min(fields.scales[field, OF_WEIGHTS], 1.0)
        fields.scales[field, OF_ATOMS] = max(fields.scales[field, OF_ATOMS], least)
