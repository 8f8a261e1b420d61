from concurrent.futures import ThreadPoolExecutor

import pytest
from support import write

from kiln.store.directory import DamagedEntryError, DirectoryStore, Record

RECORD = Record(step="alpha", builder="bake", seconds=1, inputs={})


@pytest.fixture
def store(tmp_path):
    return DirectoryStore(tmp_path / "store")


def test_an_entry_is_missed_and_then_found(store, tmp_path):
    assert store.get("key") is None
    store.put("key", RECORD, write(tmp_path / "out", {"wheels/a.whl": "content"}))
    assert (store.get("key").folder / "wheels/a.whl").read_text() == "content"


@pytest.mark.parametrize("file", ["output/wheels/a.whl", "output/wheels/b.whl", "entry.json"])
def test_a_truncated_or_planted_file_is_found(store, tmp_path, file):
    entry = store.put("key", RECORD, write(tmp_path / "out", {"wheels/a.whl": "content"}))
    (entry.folder.parent / file).write_text("con")
    with pytest.raises(DamagedEntryError):
        store.get("key")
    store.discard("key")
    assert store.get("key") is None


def test_racing_builds_all_get_one_whole_entry(store, tmp_path):
    def put(number):
        output = write(tmp_path / str(number), {"a": str(number), "b": str(number)})
        return store.put("key", RECORD, output).record

    with ThreadPoolExecutor(8) as pool:
        records = list(pool.map(put, range(8)))
    assert records == [store.get("key").record] * 8
    assert records[0].files["a"] == records[0].files["b"]
