"""The machine that the command line runs on. Nothing here exists inside a Dagger module."""
