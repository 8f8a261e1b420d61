"""Gives Dagger's SDK the settings that it takes only from this process's variables."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module

# The command line turns this off. Another program that imports kiln may use beartype itself.
checks_types = True


@contextmanager
def inherited(env: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in env if name in os.environ}
    os.environ.update(env)
    try:
        yield
    finally:
        for name in env:
            del os.environ[name]
        os.environ.update(before)


def load() -> None:
    """Unless beartype finds that variable, it takes a second to wrap the SDK's methods."""
    with inherited({} if checks_types else {"PYTHONOPTIMIZE": "1"}):
        import_module("dagger")
