"""The lock's Python packages, against real pip and small indexes on the loopback."""

import html
import json
import os
import random
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote

import anyio
import pytest
from support import commit, make_wheel, write

from kiln.errors import InputError
from kiln.files import sha256_file
from kiln.host.environment import host_fetcher
from kiln.lock import drift, lock_stack, locked_plan
from kiln.plan.planner import Request, make_plan
from kiln.settings import Settings
from kiln.stack.load import load
from kiln.stack.lock import read_locks

pytestmark = pytest.mark.installers

ANY = "py3-none-any"
AMD64, ARM64 = "linux/amd64", "linux/arm64"


class Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


class World:
    """A project, and the two indexes `main` and `extra`."""

    def __init__(self, root, address):
        self.root, self.project = root, root / "project"
        self.urls = {name: f"{address}/{name}/" for name in ("main", "extra")}
        self.env = {"PIP_INDEX_URL": self.urls["main"], "PIP_EXTRA_INDEX_URL": self.urls["extra"]}
        self.stack()

    def wheel(self, name, tag=ANY, requires=(), python=None, on="main", yanked=False, page=True):
        """Publishes NAME-VERSION. Without `page`, only its metadata has Requires-Python."""
        folder = self.root / "served" / on / name.partition("-")[0]
        file = make_wheel(folder / f"{name}-{tag}.whl", {"where.py": f"# {on}"}, requires, python)
        marks = f' data-requires-python="{html.escape(python)}"' if python and page else ""
        marks += ' data-yanked="gives wrong results"' * yanked
        with (folder / "index.html").open("a") as stream:
            link = f"{quote(file.name)}#sha256={sha256_file(file)}"
            stream.write(f'<a href="{link}"{marks}>{file.name}</a>\n')
        return sha256_file(file)

    def wheels(self, *names, **keys):
        for name in names:
            self.wheel(name, **keys)

    def stack(self, *packages, platforms=(AMD64,), glibc="2.41", **keys):
        # An image by digest needs no registry to be locked.
        toolchain = {"extends": "debian-cpu", "image": f"debian@sha256:{'0' * 64}", "glibc": glibc}
        stack = {
            "name": "x",
            "variants": {"cpu": {"toolchain": toolchain, "platforms": platforms}},
            "runtime": {"python_packages": packages},
        }
        write(self.project, {"kiln.yaml": json.dumps(stack | keys)})

    def engine(self, files, *packages, dependencies=(), **keys):
        project = f"[project]\nname = 'motor'\nversion = '1'\ndependencies = {[*dependencies]}"
        write(self.project / "engine", {"pyproject.toml": project})
        for name, content in files.items():
            (file := self.project / "engine" / name).parent.mkdir(exist_ok=True)
            file.write_bytes(content if isinstance(content, bytes) else content.encode())
        runtime = {"requirements": [name for name in files if name == "r.txt"]}
        self.stack(*packages, engine={"source": {"path": "engine"}, "runtime": runtime, **keys})

    @property
    def fetcher(self):
        return host_fetcher(Settings(self.env))

    def lock(self, *update):
        """Locks, and returns the image's pins. `said` has the other lines that were printed."""
        said = []
        anyio.run(lock_stack, load(None, self.project), self.fetcher, said.append, update)
        self.said = [line for line in said if not line.startswith("Locking")]
        assert "127.0.0.1" not in (self.project / "kiln.lock").read_text()
        return self.pins()

    def plan(self, platform=AMD64):
        loaded = load(None, self.project)
        plan = make_plan(loaded, read_locks(loaded), Request("cpu", platform=platform), {})
        assert not plan.unlocked
        return plan

    def requirements(self, platform=AMD64):
        return "".join(x.requirements for x in self.plan(platform).steps["system"].image.layers)

    def pins(self, platform=AMD64):
        return " ".join(line.split()[0] for line in self.requirements(platform).splitlines())

    def pip(self, text, machine="x86_64", glibc=41):
        """Returns the version and hash of each file that pip takes for these requirements."""
        kinds = [f"manylinux_2_{minor}" for minor in range(glibc, 16, -1)]
        (self.root / "asked.txt").write_text(text)
        command = [sys.executable, "-m", "pip", "install", "-q", "--dry-run", "--report=-"]
        command += [
            "--isolated",
            "--no-cache-dir",
            "--disable-pip-version-check",
            "-r",
            "asked.txt",
        ]
        command += ["-i", self.urls["main"], "--extra-index-url", self.urls["extra"], "--target=x"]
        command += ["--only-binary=:all:", "--python-version=3.13.5"]
        command += [f"--platform={kind}_{machine}" for kind in (*kinds, "manylinux2014", "linux")]
        env = os.environ | {"PIP_CONFIG_FILE": os.devnull}
        done = subprocess.run(command, cwd=self.root, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return {
            each["metadata"]["name"]: (
                each["metadata"]["version"],
                each["download_info"]["archive_info"]["hashes"]["sha256"],
            )
            for each in json.loads(done.stdout)["install"]
        }


@pytest.fixture
def world(tmp_path, monkeypatch):
    monkeypatch.setenv("UV_NO_CACHE", "1")
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=tmp_path / "served"))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield World(tmp_path, f"http://127.0.0.1:{server.server_port}")
    server.shutdown()
    server.server_close()


def random_tag(rng):
    if rng.random() < 0.2:
        return rng.choice([ANY, "py2.py3-none-any", "cp313-none-any", "py2-none-any"])
    python = rng.choice(["cp313-cp313"] * 3 + ["cp312-cp312", "cp313-cp313t", "py3-none"])
    python = rng.choice([python, python, "cp39-abi3", "cp311-abi3", "cp314-abi3"])
    systems = [f"manylinux_2_{minor}" for minor in (17, 24, 28, 35, 39, 41, 44)]
    system = rng.choice([*systems, "manylinux2014", "linux", "musllinux_1_2", "macosx_11_0"])
    return f"{python}-{system}_{rng.choice(['x86_64', 'aarch64'])}"


def random_packages(world, rng, count):
    """Publishes a forest of packages, and returns its roots. Each package's 1.0 always installs.

    A package has one parent, so that there is one best answer.
    """
    roots, limits = [], ["", "", ">=1", "<3", "!=2.0", "<=2.0"]
    for number in range(count):
        name, has_child = f"p{number}", number % 3 == 0 and number + 1 < count
        roots += [name + rng.choice(limits)] * (number % 3 != 1)
        page = rng.random() < 0.8
        world.wheel(f"{name}-1.0", on=rng.choice(["main", "extra"]))
        for version in rng.sample(["1.5", "2.0", "2.0+cpu", "2.1", "3.0", "4.0rc1"], 4):
            requires = [f"p{number + 1}{rng.choice(limits)}"] * has_child
            python = rng.choice([None] * 5 + [">=3.9", ">=3.13.2", ">=3.14", "<3.13"])
            builds = ["", "", "", "1-", "2-", "10-"]
            for tag in sorted(
                {rng.choice(builds) + random_tag(rng) for _ in range(rng.randint(1, 7))}
            ):
                for on in rng.choice([["main"], ["main"], ["extra"], ["main", "extra"]]):
                    is_yanked = rng.random() < 0.15
                    world.wheel(f"{name}-{version}", tag, requires, python, on, is_yanked, page)
    return roots


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 20))]
)
def test_each_platform_gets_the_file_that_pip_takes(world, seed):
    rng = random.Random(seed)
    roots, glibc = random_packages(world, rng, 12), [41, 35, 28, 26][seed % 4]
    keys = {"platforms": (AMD64, ARM64), "glibc": f"2.{glibc}"}
    world.stack(*roots, **keys)
    world.lock()
    locked = {platform: world.requirements(platform) for platform in (AMD64, ARM64)}
    for platform, machine in (AMD64, "x86_64"), (ARM64, "aarch64"):
        taken = world.pip("\n".join(roots), machine, glibc)
        pins = {line.split()[0] for line in locked[platform].splitlines()}
        assert pins == {f"{name}=={version}" for name, (version, _) in taken.items()}
        # This is how the image installs them.
        assert world.pip(locked[platform], machine, glibc) == taken
        # As prebuilt wheels, the same releases give the same files.
        prebuilt = {
            name: {
                "source": {"wheel": f"{name}=={version}"},
                "without": [*map("p{}".format, range(12))],
            }
            for name, (version, _) in taken.items()
        }
        world.stack(components=prebuilt, **keys | {"platforms": (platform,)})
        anyio.run(lock_stack, load(None, world.project), world.fetcher, print)
        steps = world.plan(platform).steps
        assert {name: steps[name].source.pin for name in taken} == {
            name: sha256 for name, (_, sha256) in taken.items()
        }


def test_a_changed_requirement_moves_its_package_and_what_it_forces(world):
    world.wheels("a-1", "b-1", "below-1", "other-1")
    world.wheel("z-1", requires=["below", "other"])
    world.stack("a", "b", "z")
    assert (world.lock(), world.said) == ("a==1 b==1 below==1 other==1 z==1", [])
    world.wheels("a-2", "b-2", "below-2", "other-2", "new-1")
    world.wheel("z-2", requires=["below>=2", "other", "new"])
    assert (world.lock(), world.said) == ("a==1 b==1 below==1 other==1 z==1", [])
    world.stack("a", "z>=2")
    assert world.lock() == "a==1 below==2 new==1 other==1 z==2"
    assert world.said == ["Moved below 1 -> 2", "Added new 1", "Moved z 1 -> 2", "Removed b 1"]
    assert world.lock("system") == "a==2 below==2 new==1 other==2 z==2"


def test_a_build_keeps_the_pins_too(world):
    world.wheels("a-1", "b-1", "c-1")
    for packages in ["a"], ["a", "b"], ["a", "b", "c"]:
        world.stack(*packages)
        anyio.run(locked_plan, load(None, world.project), Request("cpu"), world.fetcher, print)
        world.wheel(f"{packages[-1]}-2")
    assert world.pins() == "a==1 b==1 c==1"


def test_update_moves_one_package_as_far_as_its_dependents_allow(world):
    world.wheels("b-1", "c-1", "deep-1", "z-1", "top-1")
    world.wheel("top-2", requires=["deep<3"])
    world.stack("b", "c", "top", "z")
    world.lock()
    world.wheels("b-2", "c-2", "deep-3", "top-3")
    world.wheel("z-2", requires=["b>=2"])
    world.wheel("deep-2", requires=["c>=2"])
    assert world.lock("Z") == "b==2 c==1 deep==1 top==2 z==2"
    assert world.said == ["Moved b 1 -> 2", "Moved z 1 -> 2"]
    assert world.lock("deep") == "b==2 c==2 deep==2 top==2 z==2"
    with pytest.raises(InputError, match='nothing of "depe" is locked'):
        world.lock("depe")
    assert world.lock("system") == "b==2 c==2 top==3 z==2"


def test_a_new_platform_changes_nothing_for_the_others(world):
    world.wheels("a-1", "b-1")
    world.wheel("b-2", "py3-none-manylinux_2_28_x86_64")
    world.stack("a", "b")
    world.lock()
    before = world.requirements()
    world.wheel("a-2")
    world.stack("a", "b", platforms=(AMD64, ARM64))
    assert anyio.run(drift, load(None, world.project), world.fetcher)
    assert (world.lock(), world.pins(ARM64)) == ("a==1 b==2", "a==1 b==1")
    assert world.requirements() == before


def test_an_entry_for_every_target_is_kept_and_its_pins_outlive_it(world):
    sha256 = world.wheel("a-1")
    world.wheels("a-2", "b-1")
    old = world.wheel("w-1", "py3-none-manylinux_2_17_x86_64")
    new = world.wheel("w-1", "py3-none-manylinux_2_28_x86_64")
    entry = {"a==1 ; sys_platform == 'linux'": [sha256], "a==2 ; sys_platform != 'linux'": [old]}
    files = {f"w-1-py3-none-manylinux_2_{n}_x86_64.whl": h for n, h in ((17, old), (28, new))}
    pins = {"python": {"3.13: a without w": entry}, "wheels": {"w==1": files}}
    write(world.project, {"kiln.lock": json.dumps(pins)})
    prebuilt = {"w": {"source": {"wheel": "w==1"}}}
    world.stack("a", components=prebuilt)
    world.lock()
    assert (
        json.loads((world.project / "kiln.lock").read_text())["python"].items()
        >= pins["python"].items()
    )
    world.stack("a", "b", components=prebuilt)
    assert (world.lock(), world.plan().steps["w"].source.pin) == ("a==1 b==1", old)
    world.lock("w")
    assert world.plan().steps["w"].source.pin == new
    assert world.said == [f"Moved wheel w==1: {' -> '.join(files)}"]


def test_a_yanked_release_is_taken_only_by_its_exact_version(world):
    world.wheel("a-1")
    world.wheel("a-2", yanked=True)
    world.stack("a")
    assert world.lock() == "a==1"
    world.stack("a==2")
    assert world.lock() == "a==2"
    assert f"warning: a-2-{ANY}.whl is yanked: gives wrong results" in world.said
    (world.project / "kiln.lock").unlink()
    world.stack("a>1")
    with pytest.raises(InputError, match="yanked"):
        world.lock()
    world.wheel("b-1", requires=["a==2"])
    world.stack("b")
    assert world.lock() == "a==2 b==1"


def test_a_package_without_a_wheel_for_the_variant_is_refused(world):
    world.wheel("a-1", "py3-none-macosx_14_0_arm64")
    world.wheel("b-1", python="<3.13")
    for name, cause in ("a", "linux/amd64"), ("b", "requires Python <3.13"):
        world.stack(name)
        with pytest.raises(InputError, match=f"(?s){name} cannot be resolved.*{cause}"):
            world.lock()


def test_a_package_with_only_source_releases_is_offered_as_a_component(world):
    links = (f'<a href="a-{n}.tar.gz#sha256={"0" * 64}">a-{n}.tar.gz</a>' for n in (1, 2, 3))
    write(world.root, {"served/main/a/index.html": "".join(links)})
    world.stack("a<3")
    with pytest.raises(InputError) as refused:
        world.lock()
    assert refused.value.next_step.endswith("components: {a: {source: {sdist: a==2}}}")


def test_the_file_of_the_locked_hash_is_fetched_from_either_index(world):
    world.wheel("w-1")
    world.stack(components={"w": {"source": {"wheel": "w==1"}}})
    for name, sha256 in ("main", None), ("extra", world.wheel("w-1", on="extra")):
        fetcher = world.fetcher
        if name == "main":
            fetcher = host_fetcher(Settings({"PIP_INDEX_URL": world.urls["main"]}))
        anyio.run(lock_stack, load(None, world.project), fetcher, print, ["w"])
        source = world.plan().steps["w"].source
        anyio.run(world.fetcher.fetch, source, world.root / name)
        assert sha256_file(world.root / name / source.filename) == (sha256 or source.pin)


@pytest.mark.parametrize(
    ("files", "pins"),
    [
        ({"r.txt": "-c c.txt\na", "c.txt": "b<2\nunused==1"}, "a==2 b==1"),
        ({"r.txt": "-rd/x.txt", "d/x.txt": "--constraint=../c.txt\na", "c.txt": "A==1"}, "a==1"),
        ({"r.txt": "-c c.txt\na", "c.txt": "a<2; python_version < '3'"}, "a==2 b==2"),
        ({"r.txt": "-c c.txt", "c.txt": "-r x.txt", "x.txt": "b"}, "b==2"),
        ({"r.txt": "-r ../../x.txt", "../../x.txt": "b<2", "../x.txt": "b"}, "b==1"),
        ({"r.txt": "--pre\nb"}, "b==3rc1"),
        ({"r.txt": "--only-binary :all:\n--prefer-binary\nb\\\n  <2  # why\r\n"}, "b==1"),
        ({"r.txt": "-i https://pypi.org/simple\nb"}, "b==2"),
        ({"r.txt": "b<2\r\n".encode("utf-16")}, "b==1"),
        ({"r.txt": "b<2\r\n".encode("utf-8-sig")}, "b==1"),
        ({"r.txt": "b<2  # für\n".encode("latin-1")}, "b==1"),
    ],
)
def test_a_requirements_file_means_what_it_means_to_pip(world, files, pins):
    world.wheels("a-1", "b-1", "b-2", "b-3rc1")
    world.wheel("a-2", requires=["b"])
    world.engine(files)
    assert world.lock() == pins


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("b\n--extra-index-url https://me:hunter2@x.example/cpu", "r.txt:2 has --extra-index-url"),
        ("-i https://x.example/cpu\nb", "r.txt:1 has --index-url"),
        ("--no-index\nb", "has --no-index"),
        ("-f wheels\nb", "has --find-links"),
        ("--no-binary b\nb", "has --no-binary"),
        ("-e .", "has --editable"),
        ("-e git+https://me:hunter2@x.example/c.git#egg=c", "asks for c by URL"),
        ("./c", "r.txt:1: a path or a URL"),
        ("c-1-py3-none-any.whl", "r.txt:1: a path or a URL"),
        ("-r https://me:hunter2@x.example/r.txt", "includes a file by URL"),
        ("-r r.txt", "references itself"),
        ("-c gone.txt", "there is no gone.txt"),
        ("b==${HOME}", r"does not expand \$HOME"),
        ("--upgrade", "no such option: --upgrade"),
        ("b==1 --hash=sha256:" + "0" * 64, "with a --hash"),
        ("b\n".encode("utf-16-le"), "UTF-16"),
    ],
)
def test_what_kiln_cannot_honour_is_refused_by_name(world, text, cause, capsys):
    world.wheel("b-1")
    world.engine({"r.txt": text})
    with pytest.raises(InputError, match=f"(?s){cause}") as raised:
        world.lock()
    assert "hunter2" not in str(raised.value)
    assert capsys.readouterr().err == ""


def test_a_pinned_sources_index_is_honoured_if_this_machine_has_it(world):
    world.wheel("b-1")
    world.wheel("b-1+cpu", on="extra")
    files = {"r.txt": f"--extra-index-url {world.urls['extra'].rstrip('/')}\nb"}
    commit(world.project / "repo", files)
    component = {"source": {"git": "repo"}, "runtime": {"requirements": "r.txt"}}
    world.stack(components={"one": component})
    assert world.lock() == "b==1+cpu"
    del world.env["PIP_EXTRA_INDEX_URL"]
    with pytest.raises(InputError, match="Set PIP_EXTRA_INDEX_URL"):
        world.lock("b")
    world.stack(components={"one": component | {"ignored_options": "--extra-index-url"}})
    assert world.lock() == "b==1"


def test_hashes_choose_among_a_releases_files(world):
    plain = world.wheel("b-1")
    world.wheel("b-1", "py3-none-manylinux_2_17_x86_64")
    world.engine({"r.txt": "b==1"})
    world.lock()
    world.engine({"r.txt": f"--require-hashes\nb==1 \\\n    --hash=sha256:{plain}\n"})
    world.lock()
    assert world.requirements() == f"b==1 --hash=sha256:{plain}\n"


def test_constraints_hold_in_a_build_and_in_the_tests_image(world):
    world.wheels("setuptools-1", "b-1", "b-2")
    world.engine({"b.txt": "-c c.txt\nsetuptools", "c.txt": "setuptools<2"}, requirements="b.txt")
    stack = json.loads((world.project / "kiln.yaml").read_text())
    stack["tests"] = {"requirements": "t.txt", "ignored_options": "--editable"}
    write(
        world.project,
        {"kiln.yaml": json.dumps(stack), "t.txt": "-e .\n-c c.txt\nb", "c.txt": "b<2"},
    )
    world.lock()
    assert world.plan().steps["engine"].image.layers[-1].requirements.startswith("setuptools==1 ")
    assert (
        "b==1"
        in json.loads((world.project / "kiln.lock").read_text())["python"]["3.13: b within b<2"]
    )


def test_the_projects_own_list_of_dependencies_is_read(world):
    world.wheels("a-1", "b-1")
    world.engine({}, dependencies=["a", "gone; os_name == 'nt'"])
    assert world.lock() == "a==1"
    world.wheel("a-2")
    world.engine({}, dependencies=["a", "b", "c", "motor[all]"], without="c")
    assert world.lock() == "a==1 b==1"
    world.engine({}, dependencies=["c @ https://x.example/c.zip"])
    with pytest.raises(InputError, match="asks for c by URL"):
        world.lock()


def test_a_stacks_copy_of_that_list_serves_until_it_is_stale(world):
    world.wheel("a-1")
    world.engine({}, "a")
    world.lock()
    world.wheel("a-2")
    world.engine({}, "a", dependencies=["a>=1"])
    assert world.pins() == "a==1"
    world.engine({}, "a", dependencies=["a>=2"])
    assert world.lock() == "a==2"


def test_a_dependency_that_the_stack_supplies_is_not_taken_from_an_index(world):
    world.engine({}, dependencies=["my_part", "torch", "unmet"])
    write(world.project, {"p/setup.py": "setup(name='My.Part')"})
    world.stack(
        engine={"source": {"path": "engine"}},
        components={"part": {"source": {"path": "p"}}},
        runtime={"packages": "python3-torch"},
        checks={"conflicts": {"motor": "unmet"}},
    )
    assert world.lock() == ""


@pytest.mark.parametrize(
    ("files", "source"),
    [
        ({"setup.py": "setup(install_requires=['a'])"}, "path"),
        ({"setup.py": "setup(install_requires=f())", "PKG-INFO": "Requires-Dist: a"}, "path"),
        ({"pyproject.toml": "[project]\ndependencies = ['a']"}, "git"),
    ],
)
def test_other_lists_of_dependencies(world, files, source):
    world.wheel("a-1")
    commit(world.project / "engine", files)
    world.stack(engine={"source": {source: "engine"}, "dynamic_dependencies": "PKG-INFO" in files})
    assert world.lock() == "a==1"
