"""Opens the stores that a command names, or else this machine's own."""

from collections.abc import Sequence

from kiln.host.folders import cache_dir
from kiln.store.copies import FolderCopies
from kiln.store.directory import DirectoryStore
from kiln.store.layered import Stores, open_store


def default_store() -> str:
    return str(cache_dir() / "store")


def open_stores(own: str | None, others: Sequence[str] | None = None) -> Stores:
    copies = FolderCopies(DirectoryStore(cache_dir() / "copies"))
    return Stores(open_store(own or default_store()), [*map(open_store, others or ())], copies)
