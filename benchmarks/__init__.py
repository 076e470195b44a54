"""Benchmarks. They measure; the tests under tests/ never do."""
