import importlib
import json
import runpy

import pytest
from demo import demo_project
from fake_builder import FakeBuilder, Project
from hypothesis import given
from hypothesis import strategies as st
from packaging.version import Version
from support import kiln, make_wheel, write

from kiln import resources
from kiln.errors import KilnError
from kiln.plan.planner import Request, make_plan
from kiln.stack.load import load
from kiln.stack.lock import Lock
from kiln.wheels import rewrite, stamp
from kiln.wheels.rewrite import placeholder

WHEEL = "tool-1.0-py3-none-any.whl"


def engine(folder):
    return make_plan(load(None, folder), Lock(), Request("cpu"), {}).steps["engine"]


@pytest.mark.parametrize(
    ("name", "same_unstamped"),
    [("motor/__init__.py", True), ("motor/new.py", False), ("pyproject.toml", False)],
)
def test_only_an_edit_of_a_verbatim_file_keeps_the_unstamped_wheel(tmp_path, name, same_unstamped):
    before = engine(demo_project(tmp_path))
    after = engine(write(tmp_path, {f"engine/{name}": "# edited"}))
    assert after.key != before.key
    assert (after.raw.key == before.raw.key) == same_unstamped


def test_the_build_cannot_import_a_verbatim_file(tmp_path):
    engine(demo_project(tmp_path)).raw.source.tree.copy_to(tmp_path / "copy")
    with pytest.raises(RuntimeError, match=r"verbatim.*motor/__init__\.py"):
        runpy.run_path(tmp_path / "copy/motor/__init__.py")
    assert "hatchling" in (tmp_path / "copy/pyproject.toml").read_text()


@pytest.fixture(scope="module")
def pack(tmp_path_factory):
    """Packs a wheel as a step's container does."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(resources.DOCKER)
        repack = importlib.import_module("packing").repack

    def run(files):
        folder = tmp_path_factory.mktemp("wheel")
        return repack(make_wheel(folder / WHEEL, files), folder / "packed", recompress=True)

    return run


@given(st.dictionaries(st.sampled_from(["a.py", "b, c.py", "é/d.py", "z.py"]), st.binary()))
def test_a_filled_wheel_has_the_bytes_of_a_plain_build(pack, tmp_path_factory, files):
    source, fixed = tmp_path_factory.mktemp("source"), {"tool/lib.so": b"native" * 999}
    unstamped = pack(fixed | {f"tool/{name}": placeholder(name) for name in files})
    assert rewrite.made_from_placeholder(unstamped, files) is None
    rewrite.fill_verbatim(unstamped, files, source / WHEEL)
    plain = pack(fixed | {f"tool/{name}": content for name, content in files.items()})
    assert (source / WHEEL).read_bytes() == plain.read_bytes()


def test_a_build_that_changes_a_verbatim_file_is_refused_each_time(tmp_path):
    class Changing(FakeBuilder):
        async def run(self, step, task):
            (task.source / "main-source/a.py").write_bytes(b"# made\n" + placeholder("a.py"))
            await super().run(step, task)

    project = Project.of(tmp_path, {}, engine={})
    project.stack["engine"]["source"]["verbatim"] = "*.py"
    (tmp_path / "engine/a.py").write_text("")
    for runs in (["engine"], []):
        with pytest.raises(KilnError, match=r"engine/a\.py .* no plain copy"):
            project.build(builder := Changing())
        assert builder.ran == runs


@pytest.mark.parametrize(
    ("version", "middle", "expected"),
    [
        ("1.0", "", (1, 0)),
        ("2", "", (2,)),
        ("1.0.1.dev5", "", (1, 0, 1, "dev5")),
        ("1.4.0rc2.dev0", "'rc2', ", (1, 4, 0, "rc2", "dev0")),
        ("1.4.0rc2.dev3", "", (1, 4, 0, "dev3")),
        ("3.1.post1", "'post1', ", (3, 1, "post1")),
    ],
)
def test_a_version_file_gets_the_version_as_text_and_as_a_tuple(version, middle, expected):
    told = Version(stamp.version_placeholder(version))
    text = f"v = '{told}'\nt = ({str(told.release)[1:-1]}, {middle}'dev{told.dev}')\n"
    filled = stamp.with_version(text.encode(), version)
    assert filled.decode() == f"v = '{version}'\nt = {expected}\n"


def test_a_placeholder_that_cannot_be_replaced_is_found(pack):
    told = stamp.version_placeholder("1.0")
    assert stamp.version_files(pack({"a/v.py": told, "a/b.py": ""}), "1.0") == ["a/v.py"]
    for files in ({"a/v.so": f"\0{told}"}, {"a/v.py": told.split(".")[1]}, {f"a/{told}": ""}):
        assert stamp.version_files(pack(files), "1.0") is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"source": {"sdist": "six==1.16.0", "verbatim": "*.py"}}, "only a path source"),
        ({"kernels": {"source": {"path": "csrc", "verbatim": "*.py"}}}, "make no wheel"),
    ],
)
def test_verbatim_is_refused_where_it_cannot_work(tmp_path, change, message):
    stack = {"extends": "kiln.yaml", "engine": change}
    write(demo_project(tmp_path), {"other.yaml": json.dumps(stack)})
    assert message in kiln("plan", "cpu", "--stack", "other.yaml", cwd=tmp_path, code=2).stderr
