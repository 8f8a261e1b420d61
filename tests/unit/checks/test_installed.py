"""The conflicts among an image's Python packages that the check refuses."""

import pytest

from kiln.checks.installed import Installed, check_installed
from kiln.errors import KilnError

OURS, THEIRS = "/opt/venv/lib/python3.13/site-packages", "/usr/lib/python3/dist-packages"


def image(torch, sympy):
    packages = [{"name": "torch", "version": "2.6", "place": torch, "requires": ["sympy==1.13.1"]}]
    if sympy:
        packages.append({"name": "sympy", "version": "1.13.3", "place": sympy, "requires": []})
    return Installed(environment={}, packages=packages)


@pytest.mark.parametrize("sympy", [THEIRS, None])
def test_a_base_images_own_conflict_is_refused_only_if_all_packages_count(sympy):
    check_installed(image(THEIRS, sympy), [], {}, within="/opt/venv")
    with pytest.raises(KilnError, match="requires sympy"):
        check_installed(image(THEIRS, sympy), [], {})


@pytest.mark.parametrize(("torch", "sympy"), [(THEIRS, OURS), (OURS, THEIRS), (OURS, None)])
def test_a_conflict_with_a_package_that_kiln_installed_is_refused(torch, sympy):
    with pytest.raises(KilnError, match="requires sympy"):
        check_installed(image(torch, sympy), [], {}, within="/opt/venv")
