"""What a build reads, stores and downloads, when most of its output has not changed."""

import hashlib
import os
import zipfile

import pytest
from fake_builder import FakeBuilder, Project
from hypothesis import given, settings
from hypothesis import strategies as st
from stores import make_entry
from support import make_wheel

from kiln import files
from kiln.errors import InputError, ServiceError
from kiln.execute import packing
from kiln.store import history, protocol
from kiln.store.directory import KEPT_FOR_A_STEP, DirectoryStore, FolderCopies
from kiln.store.layered import Stores, open_store
from kiln.store.protocol import Entry
from kiln.store.s3 import S3Store
from kiln.wheels import rewrite

KEY, MB = "a" * 64, 1 << 20


def noise(size, seed=""):
    return hashlib.shake_128(seed.encode()).digest(size)


def copies_in(folder):
    return FolderCopies(DirectoryStore(folder / "copies"))


def large_entry(folder, seed=""):
    entry = make_entry(folder)
    (entry.folder / "large").write_bytes(noise(MB, seed))
    return Entry(entry.record.of(entry.folder), entry.folder)


@pytest.fixture
def hashed(monkeypatch):
    """The large files that were read only to hash them."""
    found = []

    def noting(path):
        found.extend([path.name] if path.stat().st_size >= MB else [])
        return files.sha256_file(path)

    monkeypatch.setattr(protocol, "sha256_file", noting)
    return found


@pytest.fixture
def project(tmp_path):
    """A base of 2 MB, and 9 MB of kernels that no compression shrinks."""
    project = Project.of(tmp_path, {"a": []}, engine={"kernels": {}})
    project.stack["engine"]["source"]["verbatim"] = "*.py"
    (tmp_path / "engine/main.py").write_text("")
    (tmp_path / "a/code.txt").write_bytes(noise(2 * MB))
    (tmp_path / "kernels/code.txt").write_bytes(noise(9 * MB))
    return project


def test_no_wheel_or_layer_is_read_only_to_hash_it(project, hashed):
    project.build()
    # A container writes two of these, and kiln adds the kernels to the third. Each is read once.
    made = ["a-1.0-py3-none-any.whl", "engine-1.0-py3-none-linux_x86_64.whl", "kernels.txt"]
    assert sorted(hashed) == made
    hashed.clear()
    project.build()
    assert hashed == []


def test_a_python_edit_stores_and_packs_no_kernels(project, tmp_path, monkeypatch):
    def build():
        return project.build(stores=Stores(project.store, (), copies_in(tmp_path)))

    def stored():
        return sum(item.record.size for item in history.items(project.store))

    cold, before, packed, pack = build(), stored(), [], packing.wheel_layers
    monkeypatch.setattr(
        packing, "wheel_layers", lambda *a, **k: packed.append(a[5]) or pack(*a, **k)
    )
    (tmp_path / "engine/main.py").write_text("edited")
    edited = build()
    assert stored() - before < MB // 10
    assert packed == ["rest"]
    assert edited.images["runtime"].layers[:-1] == cold.images["runtime"].layers[:-1]

    # Another machine has no copy, and puts the wheel together.
    again = project.build(builder := FakeBuilder())
    assert (again.wheels, builder.ran) == (edited.wheels, [])
    assert all(step.cached for step in again.steps)
    wheel = edited.wheels[-1]
    assert files.sha256_file(tmp_path / "out/wheels" / wheel.filename) == wheel.sha256

    project.store.discard(project.plan().steps["engine"].raw.key)
    assert Stores(project.store).record(project.plan().steps["engine"].key) is None
    assert project.build().wheels == edited.wheels


def test_a_python_edit_inflates_no_member_that_it_leaves_alone(project, tmp_path, monkeypatch):
    project.build(plan=project.plan("wheels"))
    (tmp_path / "engine/main.py").write_text("edited")
    opened, open_member = set(), zipfile.ZipFile.open

    def noting(archive, member, *more, **options):
        opened.add(getattr(member, "filename", member))
        return open_member(archive, member, *more, **options)

    monkeypatch.setattr(zipfile.ZipFile, "open", noting)
    project.build(plan=project.plan("wheels"))
    assert {
        name for name in opened if not name.endswith(".py") and "dist-info" not in name
    } == set()


def test_new_kernels_run_one_container_and_no_probe(project, tmp_path):
    class Unmeasured(FakeBuilder):
        async def prepare(self, image, task):
            raise AssertionError

    project.build()
    (tmp_path / "kernels/code.txt").write_text("new")
    wheel = project.build(builder := Unmeasured()).wheels[-1]
    assert builder.ran == ["kernels"]
    with zipfile.ZipFile(tmp_path / "out/wheels" / wheel.filename) as archive:
        assert b"new" in archive.read("kernels.txt")


def test_an_edit_in_the_output_is_undone_and_never_reaches_the_store(project, tmp_path):
    wheel = project.build().wheels[0]
    copy = tmp_path / "out/wheels" / wheel.filename
    then = copy.stat()
    project.build()
    assert copy.stat().st_ctime_ns == then.st_ctime_ns, "an unchanged wheel was copied again"
    with copy.open("r+b") as stream:
        stream.write(b"oops")
    os.utime(copy, ns=(then.st_atime_ns, then.st_mtime_ns))
    assert project.build(builder := FakeBuilder()).wheels[0] == wheel
    assert builder.ran == []
    assert files.sha256_file(copy) == wheel.sha256


def test_verify_finds_damage_that_left_the_time_alone(tmp_path):
    store = DirectoryStore(tmp_path / "store")
    store.put(KEY, large_entry(tmp_path))
    file = store.folder_of(KEY) / "large"
    then = file.stat()
    file.write_bytes(bytes(MB))
    os.utime(file, ns=(then.st_atime_ns, then.st_mtime_ns))
    (item,) = history.items(store, verify_in=tmp_path)
    assert "large is not what was stored" in item.problem


def test_only_the_latest_copies_of_a_step_stay(tmp_path):
    copies = copies_in(tmp_path)
    entries = [large_entry(tmp_path / str(n), str(n)) for n in range(KEPT_FOR_A_STEP + 2)]
    for entry in entries:
        os.utime(copies.put(entry).lasting)
    held = [copies.get(entry.record, tmp_path) is not None for entry in entries]
    assert held == [False, False] + [True] * KEPT_FOR_A_STEP


@pytest.mark.s3
def test_s3_gives_only_the_wheels_that_are_asked_for_and_each_once(
    project, s3, tmp_path, monkeypatch
):
    project.store, fetched, fetch = open_store(s3.new_url()), [], S3Store.fetch
    monkeypatch.setattr(S3Store, "fetch", lambda *a: fetched.append(a[2].step) or fetch(*a))
    cold = project.build()
    (tmp_path / "engine/main.py").write_text("edited")
    edited = project.build(wheels=["engine"])
    assert set(fetched) <= {"engine", "engine-bundle", "engine-bytecode"}
    assert edited.wheels[0] == cold.wheels[0]
    assert [path.name for path in tmp_path.glob("out/wheels/*")] == [edited.wheels[1].filename]

    for _ in range(2):
        project.build(stores=Stores(project.store, (), copies_in(tmp_path)))
    assert fetched.count("a") == 1


def test_an_unknown_step_in_wheels_is_refused(project):
    with pytest.raises(InputError, match='no wheel of "b"'):
        project.build(wheels=["b"])


def test_an_entry_that_goes_after_it_was_looked_up_is_a_retryable_error(tmp_path):
    with pytest.raises(ServiceError, match="damaged or removed"):
        Stores(DirectoryStore(tmp_path)).require(KEY, make_entry(tmp_path).record, tmp_path, print)


@settings(max_examples=10)
@given(st.sampled_from([0, 1, MB - 1, MB, MB + 1, 3 * MB]), st.binary(min_size=1, max_size=40))
def test_added_kernels_read_back_at_every_size(tmp_path_factory, size, pattern):
    folder, content = tmp_path_factory.mktemp("kernels"), (pattern * size)[:size]
    (folder / "files/tool").mkdir(parents=True)
    (folder / "files/tool/k.so").write_bytes(content)
    plain = make_wheel(folder / "tool-1.0-py3-none-any.whl", {"tool/z.py": "z"})
    wheel, names = rewrite.add_kernels(plain, folder / "files", "x86_64", folder / "out")
    assert (wheel.name, names) == ("tool-1.0-py3-none-linux_x86_64.whl", ["tool/k.so"])
    with zipfile.ZipFile(wheel) as archive:
        assert archive.read("tool/k.so") == content
        assert b"Tag: py3-none-linux_x86_64" in archive.read("tool-1.0.dist-info/WHEEL")
        listed = archive.read("tool-1.0.dist-info/RECORD").decode().splitlines()
        assert [row.partition(",")[0] for row in listed] == archive.namelist()
