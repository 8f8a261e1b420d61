"""Runs the core on this machine, with what `host` finds there. A Dagger module has no host."""
