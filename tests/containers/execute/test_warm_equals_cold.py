"""No cache, store or earlier build changes a byte or a verdict."""

import json
import os
import random
import uuid
import zipfile

import pytest
from support import commit, git, kiln, python_project, write

SETUP = """
    import ast, json, pathlib, setuptools
    trees = [ast.parse(p.read_text()) for p in sorted(pathlib.Path("eng/models").glob("*.py"))]
    facts = {
        "models": [node.name for tree in trees for node in tree.body],
        "abi": pathlib.Path("/opt/abi/abi.txt").read_text(),
    }
    pathlib.Path("eng/facts.json").write_text(json.dumps(facts))
    setuptools.setup(
        name="eng", version="1", packages=["eng", "eng.models"], package_data={"eng": ["*.json"]}
    )
    """
STACK = {
    "variants": {"cpu": {"toolchain": "debian-cpu"}},
    "components": {
        "abi": {
            "source": {"path": "abi"},
            "prefix": "/opt/abi",
            "build": "install -D -m644 abi.txt $KILN_OUT/opt/abi/abi.txt",
        },
        "plugin": {"source": {"path": "plugin"}, "imports": ["plugin"]},
    },
    "engine": {
        "source": {"path": "engine", "verbatim": ["/eng/**/*.py"]},
        "needs": ["abi"],
        "kernels": {
            "source": {"path": "csrc"},
            "build": "gcc -g -fPIC -c k.c && gcc -fPIC -c table.c && mkdir $KILN_OUT/eng && "
            "gcc -shared k.o table.o -o $KILN_OUT/eng/libk.so && cp -p tool tuning $KILN_OUT/eng",
        },
    },
}
# Each file that an edit changes, as a function of a digit. No edit changes a size or a time.
FILES = {
    "csrc/value.h": lambda n: f"#define VALUE {n}\n",
    "csrc/k.c": lambda n: (
        '#include "value.h"\n'
        + ("\n" * n).ljust(9)
        + "int value(void) { return VALUE; }\nint line(void) { return __builtin_LINE(); }\n"
    ),
    "csrc/table.bin": lambda n: f"table-{n}",
    "csrc/tuning": lambda n: str(n).ljust(1 << 20),
    "abi/abi.txt": str,
    "engine/eng/models/llama.py": lambda n: f"class Llama{n}: pass\n",
    "engine/eng/__init__.py": lambda n: f"hook{n % 2} = {n}\n",
}
SHOW = """
import ctypes, json, os, pathlib, re, eng
top = pathlib.Path(eng.__file__).parent
library = ctypes.CDLL(top / "libk.so")
print(json.dumps(json.loads((top / "facts.json").read_text()) | {
    "value": library.value(),
    "line": library.line(),
    "table": re.search(rb"table-(\\d)", (top / "libk.so").read_bytes())[1].decode(),
    "tuning": (top / "tuning").read_text().strip(),
    "program": os.access(top / "tool", os.X_OK),
    "hook": eng.hook0,
}))
"""


class Checkout:
    def __init__(self, folder):
        self.folder, self.digits, self.is_program, self.commits = folder, {}, False, 0
        table = '__asm__(".section .rodata\\n.incbin \\"table.bin\\"\\n.text");\n'
        files = {"engine/setup.py": SETUP, "engine/eng/models/__init__.py": "", "csrc/tool": ""}
        files |= {"csrc/table.c": table, **python_project("plugin", "from eng import hook0")}
        write(folder, files | {"kiln.yaml": json.dumps(STACK | {"name": f"w{uuid.uuid4().hex}"})})
        self.become(dict.fromkeys(FILES, 0), False)
        kiln("lock", cwd=folder)

    def become(self, digits, is_program):
        self.digits, self.is_program = digits, is_program
        for name, digit in digits.items():
            (path := self.folder / name).parent.mkdir(exist_ok=True)
            path.write_text(FILES[name](digit))
            os.utime(path, (10**9, 10**9))
        (self.folder / "csrc/tool").chmod(0o755 if is_program else 0o644)

    def commit(self):
        if self.commits:
            # git itself goes by size and time.
            git(self.folder, "rm", "-rq", "--cached", ".")
        self.commits += 1
        commit(self.folder, {"commits": str(self.commits)})
        git(self.folder, "tag", f"v1.{self.commits}")

    @property
    def passes(self):
        return self.digits["engine/eng/__init__.py"] % 2 == 0

    @property
    def expected(self):
        value, line, table, tuning, abi, model, hook = self.digits.values()
        facts = {"models": [f"Llama{model}"], "abi": str(abi), "value": value, "line": line + 3}
        return facts | {
            "table": str(table),
            "tuning": str(tuning),
            "program": self.is_program,
            "hook": hook,
        }


@pytest.fixture
def attempt(docker_client, tmp_path):
    """Builds, and returns the verdict: the receipt, or None if the check refuses the image."""
    image, seed = f"localhost/kiln-test:{uuid.uuid4().hex}", tmp_path / "system"

    def run(checkout, store, *options, env=None):
        command = ["build", "cpu", "--builder=bake", "--json", f"--tag={image}"]
        if not seed.exists():
            # A system image is the mirror's of the day, so every store starts from this one.
            system = [f"--store={seed}", f"--out={tmp_path / 'seed'}", "--target=system"]
            kiln(*command, *system, cwd=checkout.folder)
        command += [f"--store={store}", f"--read-store={seed}", f"--out={tmp_path / 'out'}"]
        env = {"XDG_CACHE_HOME": str(tmp_path / "cache")} | (env or {})
        done = kiln(*command, *options, cwd=checkout.folder, env=env, code=None)
        assert done.returncode == 0 or "plugin does not import" in done.stderr, done.stderr
        return None if done.returncode else json.loads(done.stdout)

    yield run
    for each in docker_client.images.list("localhost/kiln-test"):
        for tag in (tag for tag in each.tags if tag.startswith(image)):
            docker_client.images.remove(tag)


@pytest.mark.parametrize(
    ("seed", "builds"),
    [(1, 4), *(pytest.param(seed, 12, marks=pytest.mark.slow) for seed in (2, 3, 4))],
)
def test_any_sequence_of_warm_builds_ends_as_a_cold_one(
    attempt, run_in, s3, tmp_path, seed, builds
):
    chance, checkout = random.Random(seed), Checkout(tmp_path / "project")
    stores, earlier = [tmp_path / "store", tmp_path / "store", s3.new_url()], []
    sccache = f"--sccache={s3.new_url()}"
    env = {"SOURCE_DATE_EPOCH": "1700000000"}
    for _ in range(builds):
        earlier.append((checkout.digits, checkout.is_program))
        edits = {name: chance.randrange(10) for name in chance.sample([*FILES], 3)}
        edited = (checkout.digits | edits, chance.random() < 0.5)
        checkout.become(*(chance.choice(earlier) if chance.random() < 0.2 else edited))
        checkout.commit()
        options = chance.sample(["--release", "--jobs=1", "--force=kernels", sccache], 2)[1:]
        target = chance.choice(["runtime", "runtime", "wheels", "kernels"])
        store, its_env = chance.choice(stores), chance.choice([env, None])
        receipt = attempt(checkout, store, f"--target={target}", *options, env=its_env)
        assert bool(receipt) == (checkout.passes or target != "runtime")
        if target == "kernels":
            made = tmp_path / "out/kernels/eng"
            assert (made / "tuning").read_text().strip() == checkout.expected["tuning"]
            assert os.access(made / "tool", os.X_OK) == checkout.is_program
        elif receipt and target == "runtime":
            shown = run_in(receipt["images"]["runtime"]["loaded"], "python", "-c", SHOW)
            assert json.loads(shown) == checkout.expected

    last = {name: (digit + 1) % 10 for name, digit in checkout.digits.items()}
    checkout.become(last | {"engine/eng/__init__.py": 2}, True)
    checkout.commit()
    warm = attempt(checkout, store, "--release", env=env)
    shown = run_in(warm["images"]["runtime"]["loaded"], "python", "-c", SHOW)
    assert json.loads(shown) == checkout.expected
    cold = attempt(checkout, tmp_path / "empty", "--release")
    assert warm["wheels"] == cold["wheels"]
    assert warm["images"]["runtime"]["digest"] == cold["images"]["runtime"]["digest"]


def stack(folder, files, **keys):
    variants = {"cpu": {"toolchain": "debian-cpu"}}
    return write(
        folder, files | {"kiln.yaml": json.dumps({"name": "case", "variants": variants, **keys})}
    )


def test_a_check_of_the_engine_alone_needs_proof_and_never_serves_a_release(
    build, refused, builder, tmp_path
):
    def tried(*options):
        env = {"XDG_CACHE_HOME": str(cache := tmp_path / "cache" / uuid.uuid4().hex)}
        build(project, builder, *options, env=env)
        logs = "".join(path.read_text() for path in cache.rglob("check.log"))
        return {name for name in ("eng", "plugin") if f"imported {name}" in logs}

    components = {"plugin": {"source": {"path": "plugin"}, "imports": ["plugin"]}}
    files = python_project("plugin", f"# {uuid.uuid4()}") | python_project("eng", "hook = 1")
    engine = {"source": {"path": "eng", "verbatim": "*.py"}}
    project = stack(tmp_path / "project", files, components=components, engine=engine)
    kiln("lock", cwd=project)
    commit(project, {})
    assert tried() == {"eng", "plugin"}
    commit(project, {"eng/eng/__init__.py": "hook = 2"})
    git(project, "tag", "v1.1")
    assert tried() == {"eng"}
    assert tried("--release") == {"eng", "plugin"}

    commit(project, {"plugin/plugin/__init__.py": "from eng import hook"})
    build(project, builder)
    assert "plugin does not import" in refused(project, builder, "--target=base")
    commit(project, {"eng/eng/__init__.py": "hoop = 2"})
    assert "plugin does not import" in refused(project, builder)


READERS = {
    "parsed": 'len(ast.parse(Path("eng/parsed.py").read_text()).body)',
    "searched": 'subprocess.getoutput("grep -c SIZE eng/searched.py")',
    "measured": 'Path("eng/measured.py").stat().st_size',
    "copied": 'read_copy("eng/copied.py")',
}
READING_SETUP = """
import ast, os, setuptools, shutil, subprocess
from pathlib import Path
def read_copy(name):
    shutil.copyfile(name, "/tmp/copy")
    found = subprocess.getoutput("grep -c SIZE /tmp/copy")
    os.remove("/tmp/copy")
    return found
Path("eng/facts.txt").write_text(" ".join(map(str, [{}])))
setuptools.setup(name="eng", version="1", packages=["eng"], package_data={{"eng": ["*.txt"]}})
"""


def test_a_build_that_reads_verbatim_files_gets_the_real_ones(build, builder, tmp_path):
    def built(text, *names):
        done = build(
            write(tmp_path, {f"eng/{n}.py": text for n in names}), builder, "--target=wheels"
        )
        with zipfile.ZipFile(done.wheel("engine")) as wheel:
            assert wheel.read(f"eng/{names[0]}.py").decode() == text
            return wheel.read("eng/facts.txt").decode(), done

    files = {"setup.py": READING_SETUP.format(", ".join(READERS.values()))}
    stack(tmp_path, files, engine={"source": {"path": ".", "verbatim": "/eng/*.py"}})
    facts, done = built("SIZE = 1\nSIZE = 2\n", "__init__", *READERS)
    assert facts == "2 2 18 2"
    assert "its build reads eng/copied.py and 3 more" in done.log
    facts, done = built("SIZE = 1\n", *READERS)
    assert (facts, "runs again" in done.log) == ("1 1 9 1", False)
    assert "[toolchain] not needed" in built("# edited\n", "__init__")[1].log


BASE = """
    mkdir -p base/lib
    gcc -shared -fPIC core.c -o base/lib/libcore.so
    gcc -shared -fPIC $(python3-config --includes) ext.c {} -o base/_ext.so
    python -m build --wheel --no-isolation --outdir "$KILN_OUT"
    """
EXTENSION = """
    #include <Python.h>
    int core(void);
    static PyModuleDef module = {PyModuleDef_HEAD_INIT, "_ext"};
    PyMODINIT_FUNC PyInit__ext(void) { core(); return PyModule_Create(&module); }
    """


@pytest.mark.parametrize(
    ("link", "cause"),
    [("-Lbase/lib -lcore", "libcore.so"), ("", "undefined symbol: core")],
)
def test_a_base_wheel_that_does_not_load_is_refused_before_its_dependents_start(
    build, refused, tmp_path, link, cause
):
    files = python_project("base", "from base import _ext") | python_project("user")
    files |= {"base/core.c": "int core(void) { return 1; }", "base/ext.c": EXTENSION}
    base = {"source": {"path": "base"}, "build": BASE.format(link)}
    components = {"base-wheel": base, "user": {"source": {"path": "user"}, "needs": ["base-wheel"]}}
    message = refused(stack(tmp_path, files, components=components), "bake", "--target=wheels")
    assert '"base-wheel": base/_ext.so cannot load' in message
    assert cause in message
    assert "[user] running" not in message
    base["optional_libraries"] = ["_ext.so"]
    mended = build(stack(tmp_path, {}, components=components), "bake", "--target=wheels")
    assert not mended.step("base-wheel")["sccache"]
