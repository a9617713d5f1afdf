"""The loop over turns. It hands back to Python for the rare work: growing the table, linear steps, restarts."""

import math
from typing import NamedTuple

from occfm.adaptive.head import Seats
from occfm.adaptive.lanes import larger, load, magnitude, store
from occfm.adaptive.members import add_feature, clear_sums, pair_terms, refine
from occfm.adaptive.mix import mixed, publish, published_score, update_mix
from occfm.adaptive.model import Record, Scratch, entry
from occfm.adaptive.target import derivatives, observe_label, standard_label, unit_is_stale
from occfm.adaptive.watch import watch_losses
from occfm.adaptive.window import Window, remember
from occfm.arrays import Floats, Floats32
from occfm.example import Captured, Example, admit, capture, gather, has_room
from occfm.learner import Turns
from occfm.rows import Rows
from occfm.table import UNSEEN, Index

FINISHED, NEEDS_ROOM, NEEDS_UPKEEP = range(3)

_HEAVIEST = 1e6
_LIGHTEST = 1e-20


class Model(NamedTuple):
    members: Record
    head: Record
    mix: Record
    target: Record
    watch: Record
    cells: Floats32
    """(features, 4 + rank, lanes)."""
    seats: Seats
    signs: Floats32
    """(rank, lanes): ±1, or 0 where a member has no atom."""


@entry
def take_turns(
    model: Model,
    index: Index,
    window: Window,
    rows: Rows,
    turns: Turns,
    example: Example,
    scratch: Scratch,
    captured: Captured,
    scores: Floats,
    first: int,
    prescaled: bool,
) -> tuple[int, int]:
    """Take turns from `first` on. Returns the next turn to take, and the reason for stopping."""
    members, head, mix, target, watch, cells, seats, signs = model
    for turn in range(first, len(turns.row)):
        size = gather(index, rows, turns.row[turn], example, prescaled)
        learning = turns.weight[turn] > 0.0
        if learning and not has_room(index, example, size):
            return turn, NEEDS_ROOM
        clear_sums(members, scratch.sums)
        total = load(members.bias)
        for at in range(size):
            if example.rows[at] != UNSEEN:
                total += add_feature(members, head, cells, seats, scratch.sums, example.rows[at], example.values[at])
        store(members.scores, total + pair_terms(members, signs, scratch.sums))
        scores[turn] = published_score(mix, members)
        if len(scratch.trace):
            store(scratch.trace, turn, 0, load(members.scores))
            scratch.trace[turn, 1, 0] = target.offset
            scratch.trace[turn, 1, 1] = target.unit
        if turns.capture[turn]:
            capture(captured, example, size)
        if not learning:
            continue
        admit(index, example, size)
        weight = max(_LIGHTEST, min(turns.weight[turn], _HEAVIEST))
        K = members.knobs
        members.examples += 1
        width = 0.0
        for at in range(size):
            width += example.values[at] * example.values[at]
        members.width += (max(width, 1.0) - members.width) / min(members.examples, 65536)
        blend = mixed(mix, members)
        raw = turns.label[turn]
        label = standard_label(target, raw)
        slope, bend = derivatives(target, load(members.scores), label)
        offset = target.offset
        clipped = observe_label(target, raw, weight)
        remember(window, example, size, raw if members.examples <= 16 else clipped, weight)
        if target.logistic:
            chance = 1.0 / (1.0 + math.exp(-max(-30.0, min(blend + offset, 30.0))))
            error, curve = chance - label, chance * (1.0 - chance)
            evidence = bend + (slope * slope - bend) * K[12]
            joint = curve + (error * error - curve) * K[13]
            bend = larger(bend, magnitude(slope) * K[14])
            curve = max(curve, abs(error) * K[14])
            scale = mix_scale = weight
        else:
            label = standard_label(target, clipped)
            slope, bend = derivatives(target, load(members.scores), label)
            error, curve = max(-100.0, min(blend - label, 100.0)), 1.0
            evidence, joint = bend, 1.0
            target.noise += (error * error - target.noise) * max(2.0 / (members.examples + 8), K[15])
            mix_scale = weight / (target.noise + K[16])
            scale = weight / (target.noise + K[16]) ** K[17]
        alarm = watch_losses(watch, members, target, slope, error, label, weight)
        update_mix(mix, members, error * mix_scale, curve * mix_scale)
        refine(
            members, head, cells, seats, signs, scratch, example, size,
            slope * scale, bend * scale, evidence * scale, joint * scale,
        )
        publish(mix, members, head, target)
        if alarm or members.examples >= watch.due or unit_is_stale(target):
            return turn + 1, NEEDS_UPKEEP
    return len(turns.row), FINISHED
