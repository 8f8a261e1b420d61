"""Keeps the output of each step under its key."""
