import runpy

import pytest

from kiln import resources

lines_that_ask = runpy.run_path(resources.DOCKER / "version_flow.py")["lines_that_ask"]


def asked(script):
    return lines_that_ask(script.encode(), ["KILN_VERSION"], "KILN_VERSION")


@pytest.mark.parametrize(
    "script",
    [
        'setup(version=get_version(write_to="a/_version.py"))',
        'v = os.getenv("KILN_VERSION") or "0"\nf.write("v = %r" % v)\nsetuptools.setup(version=v)',
        'def own(): return os.environ["KILN_VERSION"]\nPath("v").write_text(f"v = {own()!r}")',
        'v = get_version()\nif v: print("v = {}".format(v), file=f)',
    ],
)
def test_a_script_that_passes_its_version_on(script):
    assert asked(script) == {1}


@pytest.mark.parametrize(
    "use",
    [
        'v.split(".")',
        "Version(v)",
        'Extension(define_macros=[("V", v)])',
        'run(f"make V={v}")',
        'x = "dev" in v',
        "w = v\nw[0]",
        "def own(): return v\nlen(own())",
        "def own(): return v\nkeep(own)",
        'setup(version=v + ".post1")',
        'v += ".post1"\nsetup(version=v)',
        'f.write(f"{v:.3}")',
        'f.write("%.3s" % v)',
        'f.write("{0[0]}".format(v))',
        "class Build: known = v",
        'os.environ["V"] = v',
        'run("echo $KILN_VERSION")',
        "(",
    ],
)
def test_any_other_use_ends_the_proof(use):
    assert asked(f"v = get_version()\n{use}") is None
