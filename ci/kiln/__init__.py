"""Builds and releases the software stack of a GPU inference engine.

The names in `__all__` are the Python API: see docs/python.md. All other names are internal.
"""

import time
from importlib import import_module
from typing import TYPE_CHECKING, Any

from kiln.errors import InputError, KilnError, ServiceError

if TYPE_CHECKING:
    from kiln.api import inspect_binaries, load_stack, plan_build, read_receipt, run_build

# When this process began. Until here it has only computed, so its CPU time stands for its age.
STARTED = time.monotonic() - time.process_time()

__all__ = [
    "InputError",
    "KilnError",
    "ServiceError",
    "inspect_binaries",
    "load_stack",
    "plan_build",
    "read_receipt",
    "run_build",
]


def __getattr__(name: str) -> Any:
    """The API is imported on first use, which keeps `kiln --help` quick."""
    if name not in __all__:
        raise AttributeError(f"module 'kiln' has no attribute {name!r}")
    return getattr(import_module("kiln.api"), name)
