"""Kiln against two baselines, and its figures at scale. docs/benchmark.md has the method."""
