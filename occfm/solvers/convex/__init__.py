"""Solvers with a regret bound. `ocg.py` is the published algorithm, and `blocks.py` the loop around it."""
