"""Measurements of speed and memory. They are not tests: `python -m benchmarks --help`."""
