"""Benchmarks, run by `slime-router bench`."""
