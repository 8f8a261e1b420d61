"""Runs a plan: one executor, and one module for each family of actions."""
