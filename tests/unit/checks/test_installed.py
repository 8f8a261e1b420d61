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


def with_extras(*engine_requires, place=OURS, **present):
    requires = {
        "eng": engine_requires,
        "core": [
            'simd>=2; extra == "go-fast"',
            'core[go_fast]; extra == "all"',
            'net[tls]; extra == "web"',
            'colorama; extra == "all" and sys_platform == "win32"',
        ],
        "net": ['certs; extra == "tls"'],
    }
    versions = dict.fromkeys(requires, "1") | present
    packages = [
        {"name": name, "version": version, "place": place, "requires": requires.get(name, [])}
        for name, version in versions.items()
    ]
    return Installed(environment={"sys_platform": "linux"}, packages=packages)


@pytest.mark.parametrize(
    ("requirement", "present", "said"),
    [
        ("core[Go_Fast]", {}, r"core\[go-fast\] 1 requires simd>=2.*missing"),
        ("core[go-fast]", {"simd": "1"}, "simd is 1"),
        ("core[all]", {}, r"core\[go-fast\] 1 requires simd"),
        ("core[web]", {}, r"net\[tls\] 1 requires certs"),
    ],
)
def test_what_an_extra_requires_must_be_there(requirement, present, said):
    with pytest.raises(KilnError, match=said):
        check_installed(with_extras(requirement, **present), [], {})
    check_installed(with_extras(requirement, simd="2", certs="1"), [], {})
    check_installed(with_extras(requirement), [], {"core": ["simd"], "net": ["certs"]})


def test_an_extra_that_nothing_asks_for_may_be_unmet():
    check_installed(with_extras("core", "core[unknown]", 'core[all]; extra == "dev"'), [], {})
    check_installed(with_extras("core[all]", place=THEIRS), [], {})
