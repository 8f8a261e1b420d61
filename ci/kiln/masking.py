"""Finds and masks logins. The code is docker/masking.py, as containers need it without kiln."""

import runpy
from typing import TYPE_CHECKING

from kiln import resources

__all__ = [
    "Mask",
    "find_logins",
    "hide_login",
    "secrets_of",
    "spellings",
    "with_scheme",
    "without_login",
    "without_logins",
]

FILE = resources.DOCKER / "masking.py"

if TYPE_CHECKING:
    from masking import (
        Mask,
        find_logins,
        hide_login,
        secrets_of,
        spellings,
        with_scheme,
        without_login,
        without_logins,
    )
else:
    globals().update(item for item in runpy.run_path(str(FILE)).items() if item[0] in __all__)
