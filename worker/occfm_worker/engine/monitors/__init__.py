"""What watches the stream and its results, and changes no score. Start at `monitors.py`.

guard.py        trips on the signs of a bug upstream, in the fields or in `outcomes.py`
outcomes.py     labels and losses: their `jumps.py`, the model's `foresight.py` of those, and `inversion.py`
segments.py     loss and calibration for each value of a feature
comparison.py   whether a challenger beats the model
scoreboard.py   calibration, recent AUC and the delay of labels
names.py        a sample of events, and the names of their features or fields (`field_names.py`)
recent.py       the features of the latest events
"""
