"""A wheel holds what its project builds, and what passes the gates loads."""

import json
import subprocess
import sys
import zipfile

import pytest
from native import BASE, OPS, module
from support import commit, git, python_project, write

WHEELS = ("--target", "wheels")
LIBRARIES = """
    add_library(base SHARED base.c)
    add_library(ops SHARED ops.c)
    target_link_libraries(ops base)
    """


def with_kernels(folder, cmake, **kernels):
    engine = {"source": {"path": "engine"}, "kernels": {"source": {"path": "csrc"}, **kernels}}
    stack = {"name": "case", "variants": {"cpu": {"toolchain": "debian-cpu"}}, "engine": engine}
    files = {"csrc/base.c": BASE, "csrc/ops.c": OPS, "csrc/m.c": module("_C")}
    files["csrc/CMakeLists.txt"] = f"cmake_minimum_required(VERSION 3.20)\nproject(k C)\n{cmake}"
    files |= python_project("eng", folder="engine")
    return write(folder, {"kiln.yaml": json.dumps(stack), **files})


def test_links_work_and_the_tag_follows_the_extension(build, builder, tmp_path):
    cmake = f"""
        set(CMAKE_INSTALL_RPATH "$ORIGIN")
        {LIBRARIES}
        set_target_properties(base PROPERTIES VERSION 1.2.0 SOVERSION 1)
        find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
        Python_add_library(_C MODULE WITH_SOABI m.c)
        install(TARGETS base ops _C DESTINATION eng)
        """
    write(with_kernels(tmp_path, cmake), {"csrc/base.c": BASE + "char large[1 << 20] = {1};"})
    wheel = build(tmp_path, builder).wheel("engine")
    assert "-cp313-cp313-manylinux" in wheel.name
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
        large = [each.filename for each in archive.infolist() if each.file_size > 1 << 20]
    assert large == ["eng/libbase.so.1"]
    for name, function in (
        ("libops.so", "op"),
        ("libbase.so", "base"),
        ("libbase.so.1.2.0", "base"),
    ):
        code = f"import ctypes as c; exit(c.CDLL('site/eng/{name}').{function}())"
        assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path).returncode == 7


def test_a_runpath_into_the_build_is_refused_unless_declared(build, refused, tmp_path):
    cmake = LIBRARIES + "install(FILES $<TARGET_FILE:ops> $<TARGET_FILE:base> DESTINATION eng)"
    message = refused(with_kernels(tmp_path, cmake), "bake", *WHEELS)
    assert "eng/libops.so cannot load: it needs libbase.so" in message
    assert "optional_libraries" in message
    built = build(with_kernels(tmp_path, cmake, optional_libraries=["*ops.so", "libtypo*"]), "bake")
    assert built.step("kernels")["cached"]
    assert '"libtypo*" in optional_libraries matches no library' in built.log


def test_the_image_is_refused_for_a_library_that_it_lacks(refused, builder, tmp_path):
    cmake = LIBRARIES + "install(TARGETS ops DESTINATION eng)"
    message = refused(with_kernels(tmp_path, cmake), builder)
    assert '"engine": eng/libops.so cannot load: libbase.so: cannot open shared object' in message


def test_code_for_the_builders_processor_is_not_released(build, refused, tmp_path):
    cmake = """
        add_library(base SHARED base.c)
        target_compile_options(base PRIVATE -march=native)
        install(TARGETS base DESTINATION eng)
        """
    built = build(with_kernels(tmp_path, cmake), "bake", *WHEELS)
    assert "it compiles base.c with -march=native" in built.log
    commit(tmp_path, {})
    message = refused(tmp_path, "bake", "--release", *WHEELS)
    assert "cannot go into a release" in message
    assert "native_cpu: true" in message
    commit(with_kernels(tmp_path, cmake, native_cpu=True), {})
    released = build(tmp_path, "bake", "--release", *WHEELS)
    assert released.step("kernels")["cached"]
    assert "-march" not in released.log


def test_a_flag_that_was_only_tried_is_no_native_code(build, tmp_path):
    cmake = """
        include(CheckCCompilerFlag)
        check_c_compiler_flag(-march=native HAS_NATIVE)
        add_library(base SHARED base.c)
        install(TARGETS base DESTINATION eng)
        """
    assert "native_cpu" not in build(with_kernels(tmp_path, cmake), "bake", *WHEELS).log


def test_data_files_are_those_that_pip_packs_in_the_checkout(build, builder, tmp_path):
    stack = {"name": "case", "variants": {"cpu": {"toolchain": "debian-cpu"}}}
    files = {
        "kiln.yaml": json.dumps(stack | {"engine": {"source": {"path": "engine"}}}),
        "engine/pyproject.toml": """
            [build-system]
            requires = ["setuptools", "setuptools-scm"]
            build-backend = "setuptools.build_meta"
            [project]
            name = "eng"
            dynamic = ["version"]
            [tool.setuptools_scm]
            root = ".."
            [tool.setuptools.packages.find]
            include = ["eng*"]
            """,
        "engine/.gitattributes": "*.private export-ignore\n",
        "engine/eng/__init__.py": "",
        "engine/eng/configs/mi300x.json": "{}",
        "engine/eng/notes.private": "",
    }
    commit(tmp_path, files)
    git(tmp_path, "tag", "v1.0")
    ours = build(tmp_path, builder, *WHEELS).wheel("engine")
    pip = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "./engine"]
    subprocess.run(pip, cwd=tmp_path, check=True)

    def held(wheel):
        with zipfile.ZipFile(wheel) as archive:
            return {name for name in archive.namelist() if name.startswith("eng/")}

    assert held(ours) == held(*tmp_path.glob("*.whl"))
    assert "eng/configs/mi300x.json" in held(ours)


@pytest.mark.slow
def test_a_file_that_a_package_of_the_image_also_has(build, tmp_path):
    stack = {"name": "case", "variants": {"cpu": {"toolchain": "debian-cpu"}}}
    stack["components"] = {"ours": {"source": {"path": "ours"}}}
    stack["runtime"] = {"python_packages": ["iniconfig"]}
    files = python_project("ours") | {"ours/iniconfig/exceptions.py": "ParseError = ValueError\n"}
    files["ours/pyproject.toml"] += (
        '[tool.hatch.build]\n            packages = ["ours", "iniconfig"]'
    )
    built = build(write(tmp_path, {"kiln.yaml": json.dumps(stack), **files}), "bake")
    assert "iniconfig and ours each hold iniconfig/exceptions.py" in built.log
