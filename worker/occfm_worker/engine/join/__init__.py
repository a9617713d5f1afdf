"""The label join: pairs each label with its event, and plans what the learners do in a step.

Start at `label_join.py`. It runs the rules over a step's records, and `plan.py` turns their decisions into
operations for the learners. `label_paths.py` and `label_window.py` keep parts of the rules' state,
`arrivals.py` prepares their input, and `handover.py` moves entries for resharding. Three parts lie below
them, and each imports only the later ones:

    rules/         what happens to each event and label, one record at a time
    open_events/   the queue in which events wait for their labels
    chunks.py      the older stretches of that queue, as bytes that never change
"""
