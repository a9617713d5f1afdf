"""The solvers. Start at `learner.py`, the interface that all of them offer, and `registry.py`.

`adaptive/` is the default, `convex/` has the published algorithm and its kin, and `hedged.py` joins the two.
"""
