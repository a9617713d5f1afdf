"""Choosing what to show. Start at `policy.py`, which draws an order from scores and their uncertainties.

`uncertainty.py` gets those uncertainties from a model. `formula.py` makes one value of several predictions.
"""
