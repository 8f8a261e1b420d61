"""A wheel's Python and ABI tags follow from its extensions."""

import pytest
from native import BASE, Compiler, module

from kiln.binaries import library
from kiln.wheels.stamp import Stamp, stamp

ONE = "_C.cpython-{}-x86_64-linux-gnu.so"
SOURCES = {
    "plain": BASE,
    "stable": module("_C"),
    "since 3.10": module("_C", 'PyModule_AddObjectRef(0, "", 0);'),
    "unstable": module("_C", "PyFrame_GetBack(0);"),
}


@pytest.mark.parametrize(
    ("claim", "files", "tag", "warning"),
    [
        ("py3-none", {"libk.so": "plain"}, "py3-none", ""),
        ("py3-none", {ONE.format(313): "stable"}, "cp313-cp313", ""),
        ("py3-none", {"_C.so": "stable"}, "cp313-cp313", ""),
        ("py3-none", {"_C.abi3.so": "since 3.10"}, "cp310-abi3", ""),
        ("py3-none", {ONE.format(n): "stable" for n in (312, 313)}, "cp312.cp313-cp312.cp313", ""),
        ("cp38-abi3", {"_C.abi3.so": "stable"}, "cp38-abi3", ""),
        ("cp38-abi3", {"_C.abi3.so": "since 3.10"}, "cp310-abi3", "only since 3.10"),
        ("cp38-abi3", {"_C.abi3.so": "unstable"}, "cp313-cp313", "uses PyFrame_GetBack"),
        ("cp38-abi3", {ONE.format(313): "stable"}, "cp313-cp313", "is for one Python"),
        ("cp313-cp313", {"_C.abi3.so": "stable"}, "cp313-cp313", ""),
    ],
)
def test_the_tag_is_measured(tmp_path, claim, files, tag, warning):
    cc, said = Compiler(tmp_path), []
    built = {name: cc("k.so", SOURCES[kind]) for name, kind in files.items()}
    wheel = cc.wheel("eng", built, tag=f"{claim}-linux_x86_64")
    spec = Stamp(True, None, "", "x86_64", (), "3.13")
    stamped = stamp(wheel, library.of_wheel(wheel), spec, "0", {}, (), tmp_path, said.append)
    assert stamped.name.startswith(f"eng-1.0-{tag}-manylinux")
    assert [warning in text for text in said] == [True] * bool(warning)
