"""The Online Compact Convexified Factorization Machine."""
