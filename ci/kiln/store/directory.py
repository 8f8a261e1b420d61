"""A store in a folder: STORE/KEY holds entry.json and output/."""

import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from kiln.errors import InputError, KilnError
from kiln.files import sha256_file

_CACHE_TAG = "Signature: 8a477f597d28d172789f06886806bc55\n# A store of kiln's build outputs.\n"


class DamagedEntryError(KilnError):
    pass


class Record(BaseModel):
    """entry.json: what a step was built from, and the hash of all that it made."""

    format: Literal[1] = 1
    step: str
    builder: str
    seconds: float
    inputs: dict[str, Any]
    files: dict[str, str] = {}


@dataclass(frozen=True)
class Entry:
    record: Record
    folder: Path


@dataclass(frozen=True)
class DirectoryStore:
    root: Path

    def holds(self, key: str) -> bool:
        return (self._path(key) / "entry.json").is_file()

    def get(self, key: str) -> Entry | None:
        """The entry, verified against its hashes, or None for a miss."""
        path = self._path(key)
        if not path.exists():
            return None
        try:
            record = Record.model_validate_json((path / "entry.json").read_bytes())
        except (FileNotFoundError, ValidationError) as error:
            raise DamagedEntryError(f"{path} has no valid entry.json", "Delete it.") from error
        found = _hashes(path / "output")
        for name in sorted(record.files.keys() | found.keys()):
            if record.files.get(name) != found.get(name):
                raise DamagedEntryError(f"{path}: {name} is not what was stored", "Delete it.")
        return Entry(record, path / "output")

    def put(self, key: str, record: Record, output: Path) -> Entry:
        """Move `output` in. The entry appears whole, and of two racing builds the first wins."""
        with self._staging() as staging:
            entry = Path(staging) / "entry"
            entry.mkdir()
            shutil.move(output, entry / "output")
            record = record.model_copy(update={"files": _hashes(entry / "output")})
            (entry / "entry.json").write_text(record.model_dump_json(indent=1))
            try:
                entry.rename(self._path(key))
            except OSError:
                if winner := self.get(key):
                    return winner
                raise
        return Entry(record, self._path(key) / "output")

    def discard(self, key: str) -> None:
        with self._staging() as staging:
            self._path(key).rename(Path(staging) / "entry")

    def create(self) -> None:
        """Make sure that the store can be written to, before hours go into a build."""
        try:
            self._path("").mkdir(parents=True, exist_ok=True)
            (self._path("") / "CACHEDIR.TAG").write_text(_CACHE_TAG)
        except OSError as error:
            raise InputError(
                f"the store {self.root} cannot be written to: {error.strerror}",
                "Name another folder with --store.",
            ) from error

    def _path(self, key: str) -> Path:
        return self.root / "v1" / key

    def _staging(self) -> tempfile.TemporaryDirectory[str]:
        self.create()
        return tempfile.TemporaryDirectory(prefix=".partial-", dir=self._path(""))


def _hashes(folder: Path) -> dict[str, str]:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): sha256_file(path) for path in files}
