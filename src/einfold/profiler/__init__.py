"""Benchmarks: cases and suites, the machines that run them, checking, timing and reports."""
