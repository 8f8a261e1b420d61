"""Wheels get copies of the libraries that their steps linked, with the same bytes everywhere."""

import json
import zipfile

import pytest
import releases
from demo import BUILD_WHEEL
from support import kiln, python_project, write

from kiln.files import sha256_file
from kiln.oci import attachments
from kiln.oci.reference import Reference

LINK = "gcc -shared -fPIC ops.c -L/opt/maths/lib -lmaths"
STACK = {
    "name": "copies",
    "variants": {"cpu": {"toolchain": "debian-cpu"}},
    "components": {
        "maths": {
            "source": {"path": "maths"},
            "prefix": "/opt/maths",
            "build_only": True,
            "build": 'mkdir -p "$KILN_OUT/opt/maths/lib" && gcc -shared -fPIC -fopenmp maths.c '
            '-Wl,-soname,libmaths.so -o "$KILN_OUT/opt/maths/lib/libmaths.so"',
            "runtime": {"env": {"MATHS": "1"}},
        },
    },
    "engine": {
        "source": {"path": "motor", "verbatim": ["*.py"]},
        "needs": ["maths"],
        "build": f"{LINK} -Wl,-rpath,/build/gone -o motor/libops.so; {BUILD_WHEEL}",
        "kernels": {
            "source": {"path": "kernels"},
            "build": 'mkdir "$KILN_OUT/motor"; echo "int only(void) { return 2; }" | '
            "gcc -shared -x c - -o libonly.so; "
            'gcc -shared -fPIC k.c -L. -lonly -Wl,-rpath,"$PWD" -o "$KILN_OUT/motor/libk.so"',
        },
    },
}
CODE = """
    from ctypes import CDLL
    ANSWER = CDLL(f"{__path__[0]}/libops.so").op() + CDLL(f"{__path__[0]}/libk.so").k()
    """


@pytest.fixture
def project(tmp_path):
    sources = {
        "maths/maths.c": "#include <omp.h>\nint maths(void) { return 40 + omp_in_parallel(); }",
        "motor/ops.c": "int maths(void); int op(void) { return maths(); }",
        "kernels/k.c": "int only(void); int k(void) { return only(); }",
    }
    return write(
        tmp_path, {"kiln.yaml": json.dumps(STACK), **python_project("motor", CODE), **sources}
    )


def test_the_engine_and_its_kernels_work_without_the_builds_libraries(build, run_in, project):
    built = build(project, "bake")
    assert "-manylinux_" in built.wheel("engine").name
    assert not [each for each in built.step("engine")["warnings"] if "path of the build" in each]
    with zipfile.ZipFile(built.wheel("engine")) as archive:
        copies = [name.partition("-")[0] for name in archive.namelist() if ".libs/" in name]
    assert copies == [f"motor.libs/lib{name}" for name in ("gomp", "maths", "only")]
    assert run_in(built.image, "python", "-c", "import motor; print(motor.ANSWER)") == "42\n"
    assert "maths" not in run_in(built.image, "sh", "-c", "ls /opt; env").lower()


def test_plain_bake_gives_the_same_bytes(build, plain_bake, project):
    hashes = build(project, "bake", "--target=wheels").hashes
    plain_bake(project)
    assert {each.name: sha256_file(each) for each in project.glob("dist/cpu/wheels/*")} == hashes


@pytest.mark.dagger
def test_dagger_gives_the_same_bytes(build, project):
    first, second = (build(project, each, "--target=wheels") for each in ("bake", "dagger"))
    assert first.hashes == second.hashes


@pytest.mark.slow
@pytest.mark.needs("syft")
def test_the_images_sbom_lists_the_copies(build, project, registry):
    built = build(project, "bake", f"--push={registry}/copies", "--sbom")
    pushed = Reference.parse(built.receipt["images"]["runtime"]["pushed"])
    sbom = json.loads(releases.run(lambda client: attachments.read_file(client, pushed, "sbom")))
    assert {"maths", "libonly"} <= {each["name"] for each in sbom["packages"]}


def test_only_a_prefix_is_for_the_build_alone(project):
    wheel = {"source": {"path": "motor"}, "build_only": True}
    write(project, {"kiln.yaml": json.dumps(STACK | {"components": {"maths": wheel}})})
    assert "only an install prefix" in kiln("plan", "cpu", cwd=project, code=2).stderr
