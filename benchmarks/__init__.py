"""Measurements of speed, memory and accuracy. Each module runs as `python -m benchmarks.<name>`."""
