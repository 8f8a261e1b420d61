"""Lists an image's system and Python packages, from the files of its layers in their order."""

import re
from dataclasses import dataclass, field

STATUS = "/var/lib/dpkg/status"
_PYTHON = re.compile(
    r"(.*/(?:site|dist)-packages/)(\.wh\.)?([^/-]+)-([^/]+)\.dist-info(/METADATA)?"
)


@dataclass
class Inventory:
    _system: list[str] = field(default_factory=list)
    _python: set[tuple[str, str, str]] = field(default_factory=set)

    def note(self, path: str, content: bytes) -> None:
        """Only dpkg's status needs its whole content."""
        if path == STATUS:
            paragraphs = content.decode(errors="replace").split("\n\n")
            entries = [dict(re.findall(r"(?m)^(\w+): (.*)", each)) for each in paragraphs]
            self._system = [
                f"{entry.get('Package')}={entry.get('Version')}"
                for entry in entries
                if entry.get("Status", "").endswith(" installed")
            ]
        elif found := _PYTHON.fullmatch(path):
            change = self._python.discard if found[2] else self._python.add
            change((found[1], found[3], found[4]))

    def packages(self) -> list[str]:
        python = {f"{name}=={version}" for _, name, version in self._python}
        return [*sorted(self._system), *sorted(python)]
