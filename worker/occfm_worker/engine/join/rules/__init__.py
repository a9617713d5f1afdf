"""The rules by which labels meet their events. docs/reference/label-join.md has them as a table.

They are kernels that read the queue's entries, which are in memory, and never a payload or a score. So the
join can plan a whole step before any learner runs.

Start at `matching.py`, which takes the records in order, and `closing.py`, which ends windows. They use:

    paths.py         whether labels have flowed past a window's end, on every partition
    outages.py       the events that are not to be learned, because they have not
    window.py        how long a window is, if `labels.window` is `auto`
    corrections.py   whether a label of 0 is final
    early.py         learning from open events, at the ages that `delays.py` estimates
    schedule.py      where the decisions are written
    state.py         the types that they all work on
"""
