"""JSON: `format.py` reads it, with or without a JSON Schema, and `own.py` writes the worker's outputs."""
