"""The default solver, which docs/design/algorithm.md explains. Start at `loop.py`, then `solver.py`.

Eight **members** learn from every example, each a factorization machine with its own learning rates. A
member's interactions are a sum of rank-one **atoms**, and a feature's entries in the atoms are its **cell**.

| Part | Modules |
|---|---|
| What is kept | `model.py` lays it out for kernels, and `ensemble.py` owns it |
| A member's step on one example | `members.py`, `dense_covariance.py`, `hyperparameters.py` |
| A prior for each field, and each weight's variance | `field_priors.py`, `uncertainty.py` |
| What has lately happened to each id | `history/` |
| Labels and weights as members see them | `target.py`, `weighting.py` |
| Which features get cells and bins | `cells.py`, `bins.py`, and `units.py` for a change of unit |
| New atoms, from recent examples | `linear_step.py`, `gradient.py`, `window.py` |
| From the members' scores to one | `mix.py`, then `blend.py` for late labels, then `publishing.py` |
| Prefetching | `look_ahead.py` |
| Work between examples | `maintenance.py`, and `drift.py` for when to reset |
| Changes from outside | `merging.py` with `merge_rule.py`, `reshaping.py`, `restoring.py`, `migrations.py` |
"""
