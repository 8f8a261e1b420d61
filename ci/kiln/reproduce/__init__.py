"""Builds a release again from its receipt, and compares builds."""
