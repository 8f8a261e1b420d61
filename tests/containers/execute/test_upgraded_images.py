"""An upgraded image on an earlier image's caches, with real ninja, make and Python."""

import json
import uuid

import pytest
from support import python_project, write

# Copies each source to the volume with each tool, and prints the copies and what the tools did.
JIT = """
    import json, pathlib, subprocess, alpha
    here = pathlib.Path(__file__).parent
    sources = {
        "engine": here / "gemm.cu",
        "component": pathlib.Path(alpha.__file__).with_name("alpha.h"),
        "prefix": "/opt/library/library.h",
        "file": "/srv/file.h",
    }
    log, found = pathlib.Path("/tmp/log"), {}
    log.touch()

    def run(*command, **options):
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, **options)

    for name, source in sources.items():
        (folder := pathlib.Path("/cache", name)).mkdir(exist_ok=True)
        rule = f"rule copy\\n  command = cp $in $out && echo $out >>{log}\\n"
        (folder / "build.ninja").write_text(f"{rule}build ninja.out: copy {source}\\n")
        (folder / "Makefile").write_text(f"%.out: {source}\\n\\tcp $< $@ && echo $@ >>{log}\\n")
        run("ninja", "-v", cwd=folder)
        run("make", "-sC", folder, "first.out")
        run("make", f"--directory={folder}", "-j", "2", "second.out")
        run("make", "-C", here, f"SOURCE={source}", f"OUT={folder}/own.out")
        found[name] = sorted({each.read_text() for each in folder.glob("*.out")})
    from motor.word import WORD
    print(json.dumps(found | {"bytecode": [WORD], "built": len(log.read_text().split())}))
    """
PARTS = ("engine", "component", "prefix", "file", "bytecode")


def project(folder, *, new=(), components=None, **runtime):
    word = {part: "new" if part in new else "old" for part in PARTS}
    prefix = "mkdir -p $KILN_OUT/opt/library && printf {} >$KILN_OUT/opt/library/library.h"
    stack = {
        "name": "jit",
        "variants": {"cpu": {"toolchain": "debian-cpu"}},
        "components": {
            "alpha": {"source": {"path": "alpha"}},
            "library": {"prefix": "/opt/library", "build": prefix.format(word["prefix"])},
            **(components or {}),
        },
        "engine": {"source": {"path": "motor", "verbatim": "motor/*"}},
        "runtime": {"packages": ["make"], "files": {"/srv/file.h": "file.h"}, **runtime},
    }
    files = {
        **python_project("motor"),
        **python_project("alpha"),
        "kiln.yaml": json.dumps(stack),
        "motor/motor/jit.py": JIT,
        "motor/motor/Makefile": "$(OUT): $(SOURCE)\n\tcp $< $@ && echo $@ >>/tmp/log\n",
        "motor/motor/gemm.cu": word["engine"],
        "motor/motor/word.py": f"WORD = '{word['bytecode']}'",
        "alpha/alpha/alpha.h": word["component"],
        "file.h": word["file"],
    }
    return write(folder, files)


@pytest.fixture
def serve(docker_client, run_in):
    volume = docker_client.volumes.create(f"kiln-test-{uuid.uuid4().hex}")
    options = {
        "volumes": [f"{volume.name}:/cache"],
        "environment": ["PYTHONPYCACHEPREFIX=/cache/py"],
    }
    yield lambda built: json.loads(run_in(built.image, "python", "-m", "motor.jit", **options))
    volume.remove(force=True)


def shows(*new, built=16):
    return {part: ["new" if part in new else "old"] for part in PARTS} | {"built": built}


@pytest.fixture(scope="module")
def old(build, tmp_path_factory):
    return build(project(tmp_path_factory.mktemp("old"), python_packages=["ninja"]), "bake")


@pytest.mark.parametrize(
    "part",
    [
        "engine",
        "file",
        "bytecode",
        *(pytest.param(each, marks=pytest.mark.slow) for each in ("component", "prefix")),
    ],
)
def test_an_upgrade_and_a_rollback_run_their_own_code(old, build, serve, tmp_path, part):
    # Both images are older than the cache, as in any rollout.
    new = build(project(tmp_path, new=[part], python_packages=["ninja"]), "bake")
    assert serve(old) == shows()
    assert serve(old) == shows(built=0)
    assert serve(new) == shows(part)
    assert serve(new) == shows(part, built=0)
    assert serve(old) == shows()
    kept, now = (
        {e["digest"] for e in b.receipt["images"]["runtime"]["layers"]} for b in (old, new)
    )
    assert len(now - kept) == (2 if part == "component" else 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "stack",
    [
        {"packages": ["make", "ninja-build"]},
        {"components": {"ninja": {"source": {"wheel": "ninja==1.13.0"}}}},
    ],
)
def test_ninja_may_come_from_anywhere(old, build, serve, tmp_path, stack):
    assert serve(old) == shows()
    assert serve(build(project(tmp_path, new=["engine"], **stack), "bake")) == shows("engine")


def test_a_build_outside_a_volume_is_left_alone(old, run_in):
    script = "mkdir /a && cd /a && echo 'b: ; touch b' >Makefile && make -s && make && ls -A"
    assert run_in(old.image, "sh", "-ec", script) == "make: 'b' is up to date.\nMakefile\nb\n"


@pytest.mark.parametrize("zone", ["<-12>12", "<+14>-14"])
def test_every_file_can_be_zipped_in_any_time_zone(old, run_in, zone):
    code = """
import pathlib, zipfile
files = [f for top in ("/opt", "/srv") for f in pathlib.Path(top).rglob("*") if f.is_file()]
print(min(zipfile.ZipInfo.from_file(file).date_time for file in files) > (1980, 1, 1, 12))
"""
    assert run_in(old.image, "python", "-c", code, environment={"TZ": zone}) == "True\n"


def test_the_bytecode_of_wheels_and_of_pips_packages_is_valid(old, run_in):
    said = run_in(old.image, "sh", "-c", "python -v -c 'import alpha, ninja' 2>&1")
    assert "bytecode is stale" not in said
    for package in ("alpha", "ninja"):
        assert f"site-packages/{package}/__pycache__/__init__.cpython-313.pyc'" in said
