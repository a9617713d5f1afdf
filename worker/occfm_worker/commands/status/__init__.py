"""`occfm status`: the flags and the printing. `control/status.py` does the work."""
