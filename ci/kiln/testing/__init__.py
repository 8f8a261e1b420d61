"""Runs a stack's test areas and benchmarks in an image, and compares two images."""
