"""Stages, joins, promotes and prunes images."""
