"""The published algorithm and its baselines. The default solver is in `occfm.solvers.adaptive`."""
