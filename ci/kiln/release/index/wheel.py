"""One wheel that is about to be published."""

import hashlib
import re
from dataclasses import dataclass, field
from email.parser import HeaderParser
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename
from packaging.version import Version

from kiln.binaries.contents import UnreadableError, open_wheel
from kiln.files import sha256_file
from kiln.release.index.view import FILENAME, File
from kiln.wheels import metadata


@dataclass(frozen=True)
class Wheel:
    path: Path
    project: str
    version: Version
    sha256: str
    requires_python: str | None
    requires: tuple[Requirement, ...] = field(compare=False)
    metadata: bytes = field(repr=False)

    @classmethod
    def read(cls, path: Path, expected: str | None) -> "Wheel":
        """Without a hash to expect, every member is read instead."""
        if not re.fullmatch(FILENAME, path.name):
            raise UnreadableError(path.name, "its name has a character that no wheel's may")
        sha256 = sha256_file(path)
        if expected is None:
            with open_wheel(path) as archive:
                if damaged := archive.testzip():
                    raise UnreadableError(path.name, f"{damaged} is damaged")
        elif sha256 != expected:
            raise UnreadableError(path.name, "its hash is not the receipt's")
        about = metadata.read(path)
        python = " ".join(
            str(HeaderParser().parsestr(about.text).get("Requires-Python", "")).split()
        )
        try:
            if parse_wheel_filename(path.name)[:2] != (about.name, about.version):
                raise UnreadableError(path.name, f"it says it is {about.name} {about.version}")
            SpecifierSet(python)
            requires = tuple(map(Requirement, about.requires))
        except (InvalidWheelFilename, InvalidSpecifier, InvalidRequirement) as error:
            raise UnreadableError(path.name, error) from None
        for requirement in requires:
            requirement.name = canonicalize_name(requirement.name)
        text = about.text.encode(errors="surrogateescape")
        return cls(path, about.name, about.version, sha256, python or None, requires, text)

    def under(self, commit: str) -> File:
        return File(
            project=self.project,
            version=str(self.version),
            name=self.path.name,
            commit=commit,
            sha256=self.sha256,
            size=self.path.stat().st_size,
            metadata_sha256=hashlib.sha256(self.metadata).hexdigest(),
            requires_python=self.requires_python,
        )
