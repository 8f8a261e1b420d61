"""Builds and releases the software stack of a GPU inference engine."""
