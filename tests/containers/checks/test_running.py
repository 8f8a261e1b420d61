"""An image that passes can run what it is there to run, and a release's flaws are named."""

import json
import zipfile

import pytest
from native import BASE, OPS, module
from support import commit, kiln, python_project, write

MAIN = "int base(void); int main(void) { return base() - 7; }"


def project(folder, scripts="", **keys):
    stack = {"name": "case", "variants": {"cpu": {"toolchain": "debian-cpu"}}}
    stack |= {"engine": {"source": {"path": "engine"}}, **keys}
    files = python_project("eng", "def main(): print('serving')", folder="engine")
    write(folder, {"kiln.yaml": json.dumps(stack), **files})
    with (folder / "engine/pyproject.toml").open("a") as file:
        file.write(f'[project.scripts]\neng = "eng:main"\n{scripts}')
    return folder


def test_the_entry_point_and_health_check_must_be_able_to_start(
    build, refused, builder, docker_client, tmp_path
):
    runtime = {"entrypoint": ["eng-server"], "healthcheck": "curl -f localhost || exit 1"}
    message = refused(project(tmp_path, runtime=runtime), builder)
    assert "cannot use its entry point: eng-server is not on PATH" in message
    assert "cannot use its health check: curl is not on PATH" in message
    # A file of the working folder does not hide a module from the check.
    write(tmp_path, {"deploy/json.py": "1 / 0"})
    runtime = {
        "entrypoint": ["eng"],
        "healthcheck": ["eng"],
        "files": {"/json.py": "deploy/json.py"},
    }
    built = build(project(tmp_path, runtime=runtime), builder)
    assert "warning" not in built.log
    assert docker_client.containers.run(built.image, remove=True) == b"serving\n"


def test_a_working_folder_that_the_user_may_not_enter(refused, tmp_path):
    message = refused(project(tmp_path, runtime={"user": "1000", "workdir": "/root"}), "bake")
    assert "its working folder: user 1000 may not enter /root" in message


def test_a_console_script_whose_module_is_gone(refused, tmp_path):
    message = refused(project(tmp_path, 'old = "eng.old:main"'), "bake")
    assert "the console script old: ModuleNotFoundError: No module named 'eng.old'" in message


def test_a_prefixs_usual_folders_are_found_and_checked(build, refused, run_in, tmp_path):
    script = """
        top=$KILN_OUT/opt/comms; lib=$top/lib/$(gcc -print-multiarch)
        mkdir -p $lib $top/lib64 $top/sbin $top/libexec/comms
        gcc -shared -fPIC base.c -Wl,-soname,libbase.so.1 -o $lib/libbase.so.1
        gcc -shared -fPIC ops.c $lib/libbase.so.1 -o $top/lib64/libops.so
        gcc main.c $lib/libbase.so.1 -o $top/sbin/comms-info
        gcc -shared -fPIC base.c -o libgone.so
        gcc main.c -L. -lgone -o $top/libexec/comms/helper
        """
    write(tmp_path, {"comms/base.c": BASE, "comms/ops.c": OPS, "comms/main.c": MAIN})
    comms = {"source": {"path": "comms"}, "prefix": "/opt/comms", "build": script}
    message = refused(project(tmp_path, components={"comms": comms}), "bake")
    assert '"comms": /opt/comms/libexec/comms/helper cannot load: libgone.so: cannot' in message

    comms["optional_libraries"] = ["libgone"]
    # A build that needs the prefix finds the same folders.
    user = {"prefix": "/opt/user", "needs": ["comms"]}
    user["build"] = "comms-info; mkdir -p $KILN_OUT/opt/user; touch $KILN_OUT/opt/user/ran"
    built = build(project(tmp_path, components={"comms": comms, "user": user}), "bake")
    assert built.step("comms")["cached"]
    load = "import ctypes; print(ctypes.CDLL('libops.so').op())"
    assert run_in(built.image, "sh", "-c", f'comms-info && python -c "{load}"') == "7\n"


def test_the_flaws_of_a_release_are_named_in_every_build(build, tmp_path):
    script = """
        mkdir $KILN_OUT/eng
        gcc -O2 -fPIC -c base.c; gcc -fPIC -c ops.c; ar rc libops.a ops.o
        gcc -shared base.o -Wl,--whole-archive -L. -lops -Wl,--no-whole-archive \\
            -o $KILN_OUT/eng/libslow.so
        gcc -shared base.o $(gcc -print-file-name=crtfastmath.o) -o $KILN_OUT/eng/libflush.so
        gcc -shared -fPIC base.c -o libunshipped.so
        echo "prefix=$KILN_OUT/eng" > $KILN_OUT/eng/k.pc
        """
    write(tmp_path, {"csrc/base.c": BASE, "csrc/ops.c": OPS})
    engine = {
        "source": {"path": "engine"},
        "kernels": {"source": {"path": "csrc"}, "build": script},
    }
    kiln("lock", cwd=project(tmp_path, engine=engine))
    commit(tmp_path, {})
    for is_cached in (False, True):
        built = build(tmp_path, "bake", "--target=wheels", "--release", "--version=1.0")
        assert built.step("engine")["cached"] == is_cached
        assert built.log.count("warning: engine: ") == 3
        assert "engine: eng/libslow.so is not optimised: ops.c was compiled" in built.log
        assert "engine: loading eng/libflush.so changes the floating-point mode" in built.log
        assert "engine: eng/k.pc names /build/out/eng, a path of the build" in built.log


def extension(folder, source, name="m.c", **env):
    setup = "from setuptools import Extension, setup\n"
    setup += f"setup(name='eng', version='1', ext_modules=[Extension('eng', ['{name}'])])"
    project(folder, engine={"source": {"path": "native"}, "env": env})
    return write(folder, {"native/setup.py": setup, f"native/{name}": module("eng") + source})


def test_cflags_that_replace_pythons_optimisation(build, tmp_path):
    source = '\n#ifndef __OPTIMIZE__\nconst char how[] = "made-slow";\n#endif\n'
    for flags in ("-DBLOCK=64", "-DBLOCK=64 -O2"):
        built = build(extension(tmp_path, source, CFLAGS=flags), "bake", "--target=wheels")
        with zipfile.ZipFile(built.wheel("engine")) as wheel:
            is_slow = any(b"made-slow" in wheel.read(name) for name in wheel.namelist())
        assert is_slow == ("is not optimised: m.c" in built.log) == ("-O2" not in flags)


def test_an_extension_that_was_linked_without_the_cpp_runtime(refused, tmp_path):
    source = "\n#include <string>\nstd::string text(const char *p) { return p; }"
    linkers = {"LDSHARED": "gcc -shared", "LDCXXSHARED": "gcc -shared", "CXX": "gcc"}
    message = refused(extension(tmp_path, source, "m.cpp", **linkers), "bake", "--target=wheels")
    assert "cannot load: it is not linked with libstdc++" in message


@pytest.mark.slow
def test_a_vendors_plug_ins_do_not_stop_its_wheel(build, run_in, tmp_path):
    mpich = {"source": {"wheel": "mpich==5.0.2"}}
    built = build(project(tmp_path, components={"mpich": mpich}), "bake")
    assert "libucm" not in built.log
    assert "5.0.2" in run_in(built.image, "mpichversion")
