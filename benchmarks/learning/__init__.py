"""Convergence benchmarks: the time and the steps that each optimizer needs to reach a loss."""
