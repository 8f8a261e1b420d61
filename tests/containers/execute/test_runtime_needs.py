"""An image's variables against a real Dockerfile's, and the tools that its packages need."""

import json
import subprocess
import uuid

import pytest
from support import kiln, python_project, write

from kiln.host import engines

STACK = {"name": "case", "variants": {"cpu": {"toolchain": "debian-cpu"}}}
# Each is a stack's value, and so also what stands between the quotes of ENV NAME="...".
VALUES = [
    *("$SET", "${SET}x", "$SETx", "a$", "$ $(id) `id` $1 $$ $${SET}", "$PATH", "$HOME", "'$SET'"),
    *(r"\$SET \${SET} \\$SET a\\b a\b", "%{x} # $LATER", "${VIRTUAL_ENV}/lib"),
    *(f"${{{n}{op}a $SET}}" for n in ("SET", "EMPTY", "UNSET") for op in (":-", "-", ":+", "+")),
    *("${UNSET:-${EMPTY:-${SET}}}", r"${UNSET:-a\}b\$c}", "${UNSET:-'$SET}'}", '${UNSET:-"$SET"}'),
    *("${SET:?}", "${EMPTY?}", "${SET#*.}", "${SET##*.}", "${SET%.*}", "${SET%%.*}", "${SET#?}"),
    *("${SET/./-}", "${SET//./-}", "${SET/b*/}", r"${PATH//\//_}"),
]
ENV = {"SET": "a.b.c", "EMPTY": ""} | {f"V{n}": value for n, value in enumerate(VALUES)}
ENV |= {"LATER": "late", "PATH": "/opt/efa/bin:$PATH"}
TEXT = {"JSON": r'{"a": "it' + r"'s \"$SET\"" + '"}', "LAST": "a\\", "Q": '${UNSET:-"a b"}'}
PLAIN = {"JSON": TEXT["JSON"].replace("$SET", "a.b.c"), "LAST": "a\\", "Q": "a b"}


def variables(docker_client, image):
    return dict(e.split("=", 1) for e in docker_client.images.get(image).attrs["Config"]["Env"])


def project(folder, **stack):
    return write(folder, {"kiln.yaml": json.dumps(STACK | stack)})


@pytest.fixture(scope="module")
def from_dockerfile(build, docker_client, tmp_path_factory):
    """The variables of a Dockerfile that sets ENV on kiln's image."""
    folder, name = project(tmp_path_factory.mktemp("dockerfile")), f"localhost/{uuid.uuid4().hex}"
    before = variables(docker_client, build(folder, "bake").image)
    lines = [f'ENV {name}="{value}"' for name, value in (*before.items(), *ENV.items())]
    (folder / "Dockerfile").write_text("\n".join(["FROM scratch", *lines, "COPY kiln.yaml /"]))
    buildx = engines.find_buildx()
    command = ["env", *map("=".join, buildx.env.items()), *buildx.command, "build", "--load"]
    subprocess.run([*command, "--tag", name, folder], check=True, capture_output=True)
    yield variables(docker_client, name)
    docker_client.images.remove(name)


def test_env_is_a_dockerfiles_env(build, builder, docker_client, from_dockerfile, tmp_path):
    built = build(project(tmp_path, runtime={"env": ENV | TEXT}), builder)
    assert variables(docker_client, built.image) == from_dockerfile | PLAIN
    assert "V6 has $HOME, which is not set" in built.log


def test_plain_bake_sets_the_same_variables(plain_bake, docker_client, from_dockerfile, tmp_path):
    images = plain_bake(project(tmp_path, runtime={"env": ENV | TEXT}))
    assert variables(docker_client, f"{images}/case:cpu") == from_dockerfile | PLAIN


def test_a_required_variable_that_is_not_set_stops_the_build(tmp_path, store):
    project(tmp_path, runtime={"env": {"A": "${ROCM_PATH:?this needs ROCm}"}})
    done = kiln("build", "cpu", "--builder=bake", "--store", store("bake"), cwd=tmp_path, code=2)
    assert "runtime.env: ROCM_PATH: this needs ROCm" in done.stderr


@pytest.mark.slow
def test_an_image_with_triton_can_compile_an_extension(build, builder, run_in, tmp_path):
    write(tmp_path, python_project("triton", folder="fork"))
    built = build(project(tmp_path, components={"jit": {"source": {"path": "fork"}}}), builder)
    script = """
        echo '#include <Python.h>' | gcc -shared -fPIC -I/usr/include/python3.13 -x c - -o /tmp/a.so
        ls /tmp
        """
    assert run_in(built.image, "sh", "-ec", script) == "a.so\n"
