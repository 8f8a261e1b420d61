"""Readers of ELF files and GPU code. They need no vendor tool, and treat files as untrusted."""
