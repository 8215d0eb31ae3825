"""Benchmarks. Run `python -m benchmarks` or `pytest benchmarks` from the repository's root."""
