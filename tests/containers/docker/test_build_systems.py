"""What a project's own build system needs: its back end's requirements, crates and switches."""

import json
import re
import socket
import subprocess
import uuid

import extensions
import pytest
import yaml
from calls import call
from demo import BUILD_WHEEL, one_step_project
from source_releases import add_to_engine
from support import commit, git, kiln, python_project, wait_until, write

from kiln.sources.crates import DEFAULT_REGISTRY

STACK = "name: systems\nvariants: {cpu: {toolchain: debian-cpu}}\nengine:\n  source: {path: .}\n"
ASKING = {
    "pyproject.toml": """
        [build-system]
        requires = ["hatchling"]
        build-backend = "asking"
        backend-path = ["."]
        [project]
        name = "motor"
        version = "1.0"
        """,
    "asking.py": """
        from hatchling import build
        def get_requires_for_build_wheel(config_settings=None):
            return ["six>=1.16,<2", "colorama; sys_platform == 'win32'"]
        def build_wheel(*arguments, **options):
            import six
            return build.build_wheel(*arguments, **options)
        """,
    "motor/__init__.py": "",
}


def test_what_the_back_end_asks_for_is_locked(build, refused, builder, tmp_path):
    project = write(tmp_path, ASKING | {"kiln.yaml": STACK, "new": uuid.uuid4().hex})
    kiln("lock", cwd=project)
    message = refused(project, builder, "--locked", "--target=wheels")
    assert "asks for six<2,>=1.16" in message
    assert "build once without --locked" in message
    first = build(project, builder, "--target=wheels")
    assert any(each.startswith("six==") for each in first.step("engine")["python_packages"])
    lock = (project / "kiln.lock").read_text()
    kiln("lock", cwd=project)
    assert (project / "kiln.lock").read_text() == lock
    assert build(project, builder, "--locked", "--target=wheels").step("engine")["cached"]


def test_the_image_gets_what_the_built_wheel_requires(build, refused, run_in, tmp_path):
    setup = """
        import setuptools
        needed = open("needs.txt").read().split()
        setuptools.setup(name="motor", version="1", install_requires=needed, py_modules=["motor"])
        """
    files = {"setup.py": setup, "motor.py": "import six", "needs.txt": "six==1.16.0 idna"}
    kiln("init", cwd=(project := write(tmp_path, files)))
    kiln("lock", cwd=project)
    assert "No module named 'six'" in refused(project, "bake", "--locked")
    version = ["python", "-c", "import six; print(six.__version__)"]
    assert run_in(build(project, "bake").image, *version) == "1.16.0\n"
    kiln("lock", cwd=project)
    assert build(project, "bake", "--locked").step("engine")["cached"]
    write(project, {"needs.txt": "six==1.17.0"})
    assert run_in(build(project, "bake").image, *version) == "1.17.0\n"
    kiln("lock", cwd=project)
    assert "idna" not in (project / "kiln.lock").read_text()


def test_a_header_that_git_ignores_is_named(build, refused, tmp_path):
    project = one_step_project(tmp_path, build=f"gcc -c a.c; {BUILD_WHEEL}")
    files = {"solo/a.c": '#include "models/a.h"', "solo/models/a.h": "", ".gitignore": "models/"}
    message = refused(write(project, files), "bake", "--target=wheels")
    assert "models/a.h exists, but git ignores it" in message
    assert 'source: {exclude: ["!/models/"]}' in message
    one_step_project(
        project,
        build=f"gcc -c a.c; {BUILD_WHEEL}",
        source={"path": "solo", "exclude": ["!/models/"]},
    )
    assert build(project, "bake", "--target=wheels").wheel("solo").exists()


@pytest.mark.dagger
def test_the_module_keeps_what_the_back_end_asks_for(tmp_path):
    stack = STACK.replace("systems", f"s{uuid.uuid4().hex}")
    source = f"--source={write(tmp_path, ASKING | {'kiln.yaml': stack})}"
    python = ["with-python", "--version=3.13"]
    assert "motor-1.0" in call("build-cpu", source, *python, "wheels", "entries")
    lock = json.loads(call("lock", source, "contents"))
    assert "six<2,>=1.16" in lock["requirements"]["the build back end of engine in cpu"]


NOWHERE = "http://127.0.0.1:9/lib"
FETCHING = f"""
    cmake_minimum_required(VERSION 3.25)
    project(a NONE)
    include(FetchContent)
    FetchContent_Declare(far GIT_REPOSITORY {NOWHERE} GIT_TAG v1)
    FetchContent_MakeAvailable(far)
    """


def test_cmakes_download_is_named_with_the_input_that_replaces_it(build, refused, tmp_path):
    command = f"cmake $CMAKE_ARGS -B /tmp/made; {BUILD_WHEEL}"
    project = write(one_step_project(tmp_path, build=command), {"solo/CMakeLists.txt": FETCHING})
    message = refused(project, "bake", "--target=wheels")
    assert "tried to use the network" in message
    assert NOWHERE in message
    env = yaml.safe_load(re.search(r"env: (.*)", message)[1])
    write(project, {"far/CMakeLists.txt": ""})
    one_step_project(project, build=command, env=env, inputs={"FAR": {"source": {"path": "far"}}})
    assert build(project, "bake", "--target=wheels").wheel("solo").exists()


def test_a_download_that_the_build_gets_over_is_not_blamed(refused, tmp_path):
    command = f"git clone {NOWHERE} || echo 'int a = b;' > a.c; gcc -c a.c"
    message = refused(one_step_project(tmp_path, build=command), "bake", "--target=wheels")
    assert "undeclared" in message
    assert "network" not in message


def test_a_download_names_the_projects_switch(build, refused, tmp_path):
    setup = """
        import os, setuptools, urllib.request
        if not os.getenv("MOTOR_FORCE_BUILD", "FALSE") == "TRUE":
            urllib.request.urlopen("http://127.0.0.1:9/motor.whl")
        setuptools.setup(name="motor", version="1.0", packages=[])
        """
    project = write(tmp_path, {"setup.py": setup, "kiln.yaml": STACK})
    line = 'env: {MOTOR_FORCE_BUILD: "TRUE"}'
    assert f"\n    {line}\n" in refused(project, "bake", "--target=wheels")
    add_to_engine(project, line)
    assert build(project, "bake", "--target=wheels").wheel("engine").exists()


@pytest.mark.parametrize(
    ("flag", "line"),
    [
        ("-Wall", 'env: {CPPFLAGS: "-Wno-error=unused-variable"}'),
        pytest.param("-Wno-all", 'env: {LDFLAGS: "-Wno-error=odr"}', marks=pytest.mark.slow),
    ],
    ids=["compile", "link"],
)
def test_a_warning_that_is_an_error_names_the_flag(build, refused, tmp_path, flag, line):
    link = ["-flto", "-Werror"] if "LDFLAGS" in line else []
    setup = f"""
        from setuptools import Extension, setup
        flags = {{"extra_compile_args": ["-Werror", "{flag}", *{link}], "extra_link_args": {link}}}
        setup(name="motor", version="1.0", ext_modules=[Extension("m", ["a.cc", "b.cc"], **flags)])
        """
    sources = {
        "a.cc": "struct S { int a; }; S one; int f() { int unused; return one.a; }",
        "b.cc": "struct S { long b; }; S two;",
    }
    project = write(tmp_path, sources | {"setup.py": setup, "kiln.yaml": STACK})
    assert f"\n    {line}\n" in refused(project, "bake", "--target=wheels")
    add_to_engine(project, line)
    assert build(project, "bake", "--target=wheels").wheel("engine").exists()


@pytest.mark.slow
def test_a_fall_back_to_the_cpu_names_the_switch_that_links_cublas(build, refused, tmp_path):
    cmake = """
        cmake_minimum_required(VERSION 3.25)
        project(scale LANGUAGES CXX)
        option(SCALE_CUDA "Use the GPU" OFF)
        if(SCALE_CUDA)
          enable_language(CUDA)
          find_package(CUDAToolkit REQUIRED)
          add_library(scale SHARED scale.cu)
          target_link_libraries(scale CUDA::cublas CUDA::cuda_driver)
          target_link_options(scale PRIVATE LINKER:-z,defs)
          install(TARGETS scale DESTINATION fast_scale)
        endif()
        """
    source = """
        #include <cublas_v2.h>
        #include <cuda.h>
        __global__ void scale(float *x) { x[threadIdx.x] *= 2; }
        int start(cublasHandle_t *h, CUdeviceptr *p) { return cublasCreate(h) + cuMemAlloc(p, 1); }
        """
    files = {"CMakeLists.txt": cmake, "scale.cu": source, "fast_scale/__init__.py": ""}
    project = write(tmp_path, extensions.CUDA | files)
    kiln("init", "--gpu-archs=9.0", "--pythons=3.12", cwd=project)
    line = 'env: {CMAKE_ARGS: "-DSCALE_CUDA=ON"}'
    written = (project / "kiln.yaml").read_text()
    assert f"  {line}\n" in written
    write(project, {"kiln.yaml": written.replace(f"  {line}\n", "")})
    assert f"\n    {line}\n" in refused(project, "bake", "--target=wheels", variant="cuda")
    add_to_engine(project, line)
    done = build(project, "bake", variant="cuda")
    assert done.receipt["gpu_code"]["engine"].keys() == {"sm_90"}
    assert done.receipt["images"]["runtime"]["checked"]
    assert int(done.wheel("engine").name.split("manylinux_2_")[1].split("_")[0]) <= 28


@pytest.mark.slow
def test_a_missing_header_names_nvidias_wheel(build, refused, tmp_path):
    command = f"echo '#include <nvml.h>' >/tmp/a.cu && nvcc -c /tmp/a.cu && {BUILD_WHEEL}"
    stack = STACK.replace("debian-cpu", "debian-cuda, gpu_archs: 9.0")
    files = python_project("motor", folder=".")
    project = write(tmp_path, files | {"kiln.yaml": f"{stack}  build: {json.dumps(command)}\n"})
    line = 'python_packages: ["cuda-toolkit[nvml]==13.0.*"]'
    assert f"\n    {line}\n" in refused(project, "bake", "--target=wheels")
    add_to_engine(project, line)
    packages = build(project, "bake", "--target=wheels").step("engine")["python_packages"]
    assert any(each.startswith("nvidia-nvml-dev==13.0.") for each in packages)


@pytest.mark.slow
def test_headers_of_another_cuda_name_its_compiler(build, refused, tmp_path):
    command = f"echo '#include <cuda/std/limits>' >/tmp/a.cu && nvcc -c /tmp/a.cu && {BUILD_WHEEL}"
    stack = STACK.replace("debian-cpu", "debian-cuda, gpu_archs: 9.0")
    stack += f"  build: {json.dumps(command)}\n  python_packages: [%s]\n"
    headers = '"cuda-toolkit[cudart]==13.2.*"'
    compiler = '"cuda-toolkit[cccl,crt,nvcc,nvvm]==13.2.*"'
    project = write(tmp_path, python_project("motor", folder=".") | {"kiln.yaml": stack % headers})
    said = refused(project, "bake", "--target=wheels")
    assert "brought CUDA 13.2, and its nvcc is of CUDA 13.0" in said
    assert f"python_packages: [{compiler}]" in said
    write(project, {"kiln.yaml": stack % f"{headers}, {compiler}"})
    packages = build(project, "bake", "--target=wheels").step("engine")["python_packages"]
    assert any(each.startswith("nvidia-cuda-nvcc==13.2.") for each in packages)


@pytest.mark.slow
def test_rust_compiles_offline_through_sccache(build, refused, run_in, tmp_path):
    project = write(tmp_path, extensions.RUST | {"kiln.yaml": STACK})
    assert "compiles Rust" in refused(project, "bake", "--target=wheels")
    (project / "kiln.yaml").unlink()
    kiln("init", cwd=project)
    kiln("lock", cwd=project)
    (crates,) = json.loads((project / "kiln.lock").read_text())["crates"].values()
    assert list(crates) == ["itoa 1.0.15"]
    first = build(project, "bake", "--locked")
    assert first.step("engine")["network"] == "off"
    assert run_in(first.image, "digits") == "42\n"
    again = build(project, "bake", "--force=engine", "--jobs=1", "--target=wheels")
    assert again.step("engine")["sccache"]["Rust"] == {"hits": 1, "misses": 0}
    assert again.hashes == first.hashes


@pytest.fixture
def git_server(tmp_path):
    """Serves the repositories in tmp_path/served. Yields its address."""
    (tmp_path / "served").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def answers():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    daemon = f"{git(tmp_path, '--exec-path')}/git-daemon"
    options = ["--listen=127.0.0.1", f"--port={port}", f"--base-path={tmp_path}/served"]
    with subprocess.Popen([daemon, "--export-all", *options]) as server:
        wait_until(answers)
        yield f"git://127.0.0.1:{port}"
        server.terminate()


GIT_WORKSPACE = {
    "Cargo.toml": """
        [workspace]
        members = ["crates/*"]
        package = {version = "0.3.0", edition = "2021"}
        lints.rust.unsafe_code = "forbid"
        [workspace.dependencies]
        itoa = "=1.0.15"
        inner = {path = "crates/inner"}
        """,
    "crates/outer/Cargo.toml": """
        package = {name = "outer", version.workspace = true, edition.workspace = true}
        lints.workspace = true
        dependencies.itoa.workspace = true
        target.'cfg(unix)'.dependencies.inner = {workspace = true, features = ["on"]}
        """,
    "crates/outer/src/lib.rs": """
        pub fn text() -> String {
            format!("{} {}", itoa::Buffer::new().format(inner::N), include_str!("../../../word"))
        }
        """,
    "crates/inner/Cargo.toml": """
        package = {name = "inner", version.workspace = true}
        lib.path = "../../shared/inner.rs"
        features.on = []
        """,
    "shared/inner.rs": '#[cfg(feature = "on")] pub const N: u8 = 42;',
    "template/Cargo.toml": "{{ not toml }}",
    "word": "first",
}


@pytest.mark.slow
@pytest.mark.parametrize("has_cargo_lock", [True, False])
def test_crates_from_git_are_locked_and_built_offline(
    build, run_in, git_server, tmp_path, has_cargo_lock
):
    commit(tmp_path / "served/many", GIT_WORKSPACE)
    single = {"Cargo.toml": 'package = {name = "one", version = "1.0.0"}'}
    commit(tmp_path / "served/one", single | {"src/lib.rs": "pub const N: u8 = 1;"})
    manifest = f"""
        package = {{name = "digits", version = "1.0.0", edition = "2021"}}
        dependencies.outer = {{git = "{git_server}/many", branch = "main"}}
        dependencies.one = {{git = "{git_server}/one"}}
        """
    main = 'fn main() { println!("{} {}", outer::text(), one::N); }'
    files = extensions.RUST | {"Cargo.toml": manifest, "src/main.rs": main}
    project = write(tmp_path / "project", files)
    if has_cargo_lock:
        subprocess.run(["cargo", "generate-lockfile"], cwd=project, check=True)
        write(project, {"pyproject.toml": f"{files['pyproject.toml']}locked = true"})
    kiln("init", cwd=project)
    kiln("lock", cwd=project)
    commit(tmp_path / "served/many", {"word": "second"})
    done = build(project, "bake", "--locked")
    assert done.step("engine")["network"] == "off"
    assert run_in(done.image, "digits") == "42 first 1\n"
    if not has_cargo_lock:
        kiln("lock", "--update=engine", cwd=project)
        assert run_in(build(project, "bake", "--locked").image, "digits") == "42 second 1\n"


@pytest.mark.slow
def test_a_crate_with_other_bytes_than_its_lock_says_is_refused(refused, tmp_path):
    lock = f'[[package]]\nname = "itoa"\nversion = "1.0.15"\nsource = "{DEFAULT_REGISTRY}"\n'
    project = write(tmp_path, extensions.RUST | {"Cargo.lock": f'{lock}checksum = "{"0" * 64}"'})
    kiln("init", cwd=project)
    assert "checksum for `itoa v1.0.15` changed" in refused(project, "bake", "--target=wheels")
