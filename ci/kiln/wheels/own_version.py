"""Finds a `__version__` that a wheel's Python states, and that its metadata contradicts."""

import re
from pathlib import Path

from packaging.version import InvalidVersion, Version

from kiln.binaries.contents import open_wheel
from kiln.wheels import metadata

_STATED = re.compile(
    rb"(?m)^(?:\w+ = )?__version__(?:: *str)? *= *(?:\w+ = )?[\"']([^\"'\s]+)[\"']"
)


def disagreement(wheel: Path) -> str | None:
    about = metadata.read(wheel)
    with open_wheel(wheel) as archive:
        modules = [name for name in archive.namelist() if name.endswith(".py")]
        tops = {re.split(r"[/.]", name)[0] for name in modules}
        # Beside the package of its own name, a wheel may hold copies of other projects.
        tops = {top for top in tops if top.lower() == about.name.replace("-", "_")} or tops
        files = ("/__init__.py", "/_version.py", "/version.py", "/__about__.py", ".py")
        for name in sorted({top + file for top in tops for file in files} & {*modules}):
            found = _STATED.search(archive.read(name))
            stated = found[1].decode(errors="replace") if found else ""
            try:
                if Version(stated).public != about.version.public:
                    return f"its version is {about.version}, but {name} has __version__ {stated}"
            except InvalidVersion:
                continue
    return None
