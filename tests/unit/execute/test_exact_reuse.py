"""What a build takes from an earlier one is what it would have made itself."""

import json
import os
import zipfile

import pytest
from fake_builder import FakeBuilder, Project
from stores import make_entry

from kiln.builders.protocol import Capacity
from kiln.errors import KilnError
from kiln.store.directory import DirectoryStore, FolderCopies
from kiln.store.layered import Stores, open_store
from kiln.store.protocol import DamagedEntryError, Entry, Record

KEY, GB = "a" * 64, 10**9


def with_program(folder, name):
    entry = make_entry(folder)
    for each in ("one", "two"):
        (entry.folder / each).write_bytes(bytes(1 << 20))
    (entry.folder / name).chmod(0o755)
    return Entry(entry.record.of(entry.folder), entry.folder)


def programs(entry):
    return [name for name in entry.record.files if (entry.folder / name).stat().st_mode & 0o100]


@pytest.mark.parametrize("kind", ["folder", pytest.param("s3", marks=pytest.mark.s3)])
def test_every_store_and_its_copies_keep_the_modes(kind, request, tmp_path):
    place = request.getfixturevalue("s3").new_url() if kind == "s3" else str(tmp_path / "store")
    stores = Stores(open_store(place), (), FolderCopies(DirectoryStore(tmp_path / "copies")))
    for key, name in (("1" * 64, "one"), ("2" * 64, "two")):
        stores.own.put(key, with_program(tmp_path / name, name))
        for _ in range(2):
            assert programs(stores.get(key, tmp_path, print)) == [name]


def test_a_store_that_was_copied_without_modes_gives_them_back(tmp_path):
    (store := DirectoryStore(tmp_path / "store")).put(KEY, with_program(tmp_path, "one"))
    (store.folder_of(KEY) / "one").chmod(0o644)
    (store.folder_of(KEY) / "two").chmod(0o755)
    assert programs(Stores(store).get(KEY, tmp_path, print)) == ["one"]


def test_a_records_modes_are_in_its_checksum(tmp_path):
    fields = json.loads(with_program(tmp_path, "one").record.dump()) | {"executable": ["two"]}
    with pytest.raises(DamagedEntryError):
        Record.parse(json.dumps(fields).encode(), "store", KEY)


class Tuned(FakeBuilder):
    """Its kernels are a program of one size and time, with its source's first bytes."""

    async def run(self, step, task):
        await super().run(step, task)
        (source,) = task.source.rglob("code.txt")
        (made := task.out / "files/tool").write_bytes(source.read_bytes().ljust(1 << 20))
        made.chmod(source.stat().st_mode)
        os.utime(made, (0, 0))


def test_the_output_folder_has_the_receipts_bytes_and_modes(tmp_path):
    project, source = (
        Project.of(tmp_path, {}, engine={"kernels": {}}),
        tmp_path / "kernels/code.txt",
    )
    for text, mode in (("one", 0o644), ("two", 0o644), ("two", 0o755), ("one", 0o644)):
        source.write_text(text)
        source.chmod(mode)
        project.build(Tuned(), project.plan("kernels"))
        made = tmp_path / "out/kernels/tool"
        assert (made.read_text().strip(), made.stat().st_mode & 0o100) == (text, mode & 0o100)


def test_an_engine_without_its_kernels_is_not_taken_for_a_judged_wheel(tmp_path):
    project = Project.of(tmp_path, {}, engine={"kernels": {}})
    without_kernels = project.plan().steps["engine"].for_container
    project.build()
    del project.stack["engine"]["kernels"]
    assert project.plan().steps["engine"].raw.key != without_kernels.key
    project.build(builder := FakeBuilder())
    assert builder.ran == ["engine"]


def test_builds_for_other_stores_share_no_cache_in_the_builder(tmp_path):
    project, caches = Project.of(tmp_path, {"a": []}), []

    class Noting(FakeBuilder):
        async def run(self, step, task):
            caches.extend([] if step.script else [step.cache])
            await super().run(step, task)

    for index, name in enumerate(("release", "release/pull-requests", "release")):
        (tmp_path / "a/code.txt").write_text(str(index))
        project.store = open_store(str(tmp_path / name))
        project.build(Noting())
    assert caches[0] == caches[2] != caches[1]


class Reading(FakeBuilder):
    """Its build reads these files, one after the other, and stops at a placeholder."""

    reads = ("first.py",)

    async def run(self, step, task):
        await super().run(step, task)
        if read := [name for name in self.reads if name in step.placeholders][:1]:
            (task.out / "report.json").write_text(json.dumps({"verbatim_read": read}))


def held(project, name):
    (wheel,) = project.folder.glob("out/wheels/*")
    return zipfile.ZipFile(wheel).read(f"engine/{name}").decode()


@pytest.fixture
def listing(tmp_path):
    project = Project.of(tmp_path, {}, engine={})
    project.stack["engine"]["source"]["verbatim"] = "*.py"
    for name in ("first", "second", "third", "copied"):
        (tmp_path / f"engine/{name}.py").write_text(name)
    return project


def test_only_a_verbatim_file_that_the_build_reads_starts_it_again(listing, tmp_path):
    listing.build(builder := Reading())
    assert builder.ran == ["engine", "engine"]
    assert "its build reads first.py, so it runs again" in listing.log.getvalue()
    for name, runs in (("copied.py", []), ("first.py", ["engine"])):
        (tmp_path / "engine" / name).write_text("edited")
        listing.build(builder := Reading())
        assert (builder.ran, held(listing, name)) == (runs, "edited")


def test_a_build_that_keeps_reading_gets_every_file_in_its_third_run(listing):
    (builder := Reading()).reads = ("first.py", "second.py", "third.py")
    receipt = listing.build(builder)
    assert (builder.ran, held(listing, "third.py")) == (["engine"] * 3, "third")
    assert receipt.steps[-2].key == listing.plan().steps["engine"].key


def test_a_build_is_told_its_need_of_disk_before_anything_runs(tmp_path):
    project = Project.of(tmp_path, {"a": [], "b": []})
    project.stack["variants"]["cpu"]["toolchain"]["disk"] = "20GB"
    project.stack["components"]["a"]["disk"] = "12GB"
    with pytest.raises(KilnError, match=r'"a" fills 12 GB of the builder.s disk, which has 9\.0'):
        project.build(builder := FakeBuilder(), builder_disk=lambda: 9 * GB)
    assert builder.connections == 0
    project.build(builder_disk=lambda: 30 * GB)
    log = project.log.getvalue()
    assert log.index("warning: this build fills about 32 GB") < log.index("[toolchain] running")


def test_a_remote_builders_disk_is_compared_before_any_step_compiles(tmp_path):
    project = Project.of(tmp_path, {"a": []})
    project.stack["components"]["a"]["disk"] = "12GB"
    with pytest.raises(KilnError, match='"a" fills 12 GB'):
        project.build(builder := FakeBuilder(capacity=Capacity(4, 64 << 30, 9 * GB)))
    assert builder.ran == []
