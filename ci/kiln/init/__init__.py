"""Starts a stack for a project that has none."""
