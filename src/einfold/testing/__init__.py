"""Helpers for tests and benchmarks: comparisons, fills and timers."""
