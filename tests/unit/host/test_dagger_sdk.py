"""The command line loads Dagger's SDK without its type checks, and other programs with them."""

import subprocess
import sys

import pytest

CODE = """
import os
from kiln.host import engines
engines.import_dagger(check_types={})
import dagger
print(hasattr(dagger.Container.with_exec, "__wrapped__"), os.getenv("PYTHONOPTIMIZE"))
"""


@pytest.mark.parametrize("checks", [True, False])
def test_the_choice_reaches_the_sdk_and_no_child(checks):
    said = subprocess.check_output([sys.executable, "-c", CODE.format(checks)], text=True)
    assert said.split() == [str(checks), "None"]
