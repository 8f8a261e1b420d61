"""Reads what libraries hold and need, with no vendor tool. Their files are not trusted."""
