"""Assembles OCI images from wheels, and moves them to Docker and to registries."""
