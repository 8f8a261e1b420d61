"""Wheel files: reading them, and rewriting them without a build."""
