"""A variant with several Pythons: its plans, and how their wheels become one release."""

import pytest
from indices import listed, publish_command, put, sha, wheels, with_receipt
from support import kiln, kiln_json, make_wheel, python_project, write

from kiln.errors import InputError, KilnError
from kiln.plan.planner import Request, all_queries, make_plan
from kiln.release.channel import Channel
from kiln.release.index import wheel_set
from kiln.release.index.wheel_set import WheelSet
from kiln.stack.load import load
from kiln.stack.lock import Lock

pytestmark = pytest.mark.usefixtures("public")

STACK = """
name: many
variants:
  cpu: {toolchain: manylinux-cpu, pythons: 3.12 3.13}
  plain: {toolchain: debian-cpu}
engine:
  source: {path: motor}
  when: {python3.13: {env: {NEW: "1"}}}
"""


@pytest.fixture
def stack(tmp_path):
    return write(tmp_path, python_project("motor") | {"kiln.yaml": STACK})


def tag(minor):
    return f"cp3{minor}-cp3{minor}-manylinux_2_28_x86_64"


def output(out, *files, commit=None):
    """`files` are each a wheel's name and its requirements."""
    for name, *needs in files:
        make_wheel(out / "wheels" / name, {"at": out.name}, needs)
    return with_receipt(out, commit=commit or sha(1), pythons=["3.11", "3.12"])


def with_pure_base(out, minor):
    base = f"base-2.0+k{minor}-py3-none-any.whl"
    return output(out, [f"motor-1.0-{tag(minor)}.whl", f"base==2.0+k{minor}"], [base])


def test_the_pythons_share_the_compilers_layer_and_the_compiler_cache(stack):
    first = load(None, stack)
    a, b = (make_plan(each, Lock(), Request("cpu"), {}) for each in (first, *first.other_pythons()))
    ours, theirs = (plan.steps["toolchain"].image.layers for plan in (a, b))
    assert ours[0] == theirs[0]
    assert (ours[1].python, theirs[1].python) == ("3.12", "3.13")
    assert a.steps["engine"].cache == b.steps["engine"].cache
    assert ("NEW" in a.steps["engine"].env, "NEW" in b.steps["engine"].env) == (False, True)
    assert b.resolved_stack.stack["variants"]["cpu"]["pythons"] == ["3.13"]
    asked = {want.key for want in all_queries(first, Lock(), {})}
    assert {"linux-64: python=3.12", "linux-64: python=3.13"} <= asked


def test_a_python_that_is_not_there_is_refused(stack):
    assert kiln_json("plan", "plain", "--python=3.13", cwd=stack)["steps"]
    said = kiln("plan", "cpu", "--python=3.11", cwd=stack, code=2).stderr
    assert "Choose from 3.12, 3.13" in said
    write(stack, {"kiln.yaml": STACK.replace("manylinux", "debian")})
    with pytest.raises(InputError, match=r"kiln.yaml:3: .* has no Python 3.12"):
        load(None, stack)


def test_another_python_joins_a_release_that_is_out(tmp_path):
    index = tmp_path / "index"
    for minor in (12, 13, 12):
        put(wheels(tmp_path, "1.0", tag(minor)), index, 1, Channel.release, tags=["v1.0"])
    for view in ("rocm", "1.0/rocm", f"{sha(1)}/rocm"):
        assert listed(index / view) == [f"motor-1.0+rocm7-{tag(n)}.whl" for n in (12, 13)]
    for other in (tag(13), "cp311-abi3-manylinux_2_28_x86_64", tag(12).replace("28", "17")):
        with pytest.raises(KilnError, match="other bytes"):
            put(wheels(tmp_path, "1.0", other, note="again"), index, 1, None)


def test_a_channel_waits_for_every_python(tmp_path):
    index = tmp_path / "index"
    done = put(with_pure_base(tmp_path / "a", 11), index, 1)
    assert done.notes[0].endswith("waits for Python 3.12 on linux/amd64.")
    assert not (index / "nightly").exists()
    assert not put(with_pure_base(tmp_path / "b", 12), index, 1).notes
    assert len(listed(index / "nightly/rocm")) == 2


@pytest.mark.installers
def test_one_output_is_rehearsed_for_each_python(tmp_path):
    out = with_pure_base(tmp_path / "out", 11)
    with_pure_base(out / "python3.12", 12)
    done = publish_command(out, tmp_path / "index", 1, "--channel=nightly")
    assert sorted(done["commands"]) == ["Python 3.11 on x86_64", "Python 3.12 on x86_64"]
    assert (done["rehearsed"], done["notes"]) == (True, [])


def test_outputs_that_cannot_be_one_release_are_refused(tmp_path):
    pure = "motor-1.0-py3-none-any.whl"
    out = output(tmp_path, [pure, "base==2.0+k11"], [f"base-2.0+k11-{tag(11)}.whl"])
    output(out / "python3.12", [pure, "base==2.0+k12"], [f"base-2.0+k12-{tag(12)}.whl"])
    with pytest.raises(InputError, match="pins wheels of just one"):
        WheelSet.read(out)
    output(out / "python3.10", [f"motor-1.0-{tag(10)}.whl"], commit=sha(2))
    with pytest.raises(InputError, match=r"python3\.10 is from another build"):
        WheelSet.read(out)


@pytest.mark.installers
def test_pypi_gets_every_python_or_none(tmp_path):
    out = output(tmp_path / "out", [f"motor-1.0-{tag(11)}.whl"])
    command = ["publish", "pypi", out, "--tag=v1.0", "--repository-url=http://127.0.0.1:9/"]
    assert "no wheel for Python 3.12" in kiln(*command, cwd=tmp_path, code=2).stderr


@pytest.mark.parametrize(
    ("platform", "said"),
    [
        ("any", None),
        ("manylinux_2_28_x86_64", None),
        ("manylinux2014_x86_64", None),
        ("manylinux_2_34_x86_64", "2.34, and will not install on RHEL 8, Ubuntu 20.04, Debian 11."),
        ("manylinux_2_39_aarch64", "Ubuntu 22.04, Debian 12."),
        ("linux_x86_64", "may not load"),
    ],
)
def test_the_systems_that_are_too_old_are_named(platform, said):
    found = wheel_set.unsupported_systems(["a-1-py3-none-any.whl", f"b-1-py3-none-{platform}.whl"])
    assert [said in line for line in found] == ([True] if said else [])


def test_publishing_prints_them(tmp_path):
    folder = wheels(tmp_path, "1.0", "py3-none-manylinux_2_39_x86_64")
    assert "Debian 12" in str(put(folder, tmp_path / "index", 1))
