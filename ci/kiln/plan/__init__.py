"""Turns a stack and its lock into keyed steps, without a container engine or a network."""
