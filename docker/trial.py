"""Installs a component's wheel in the container that built it, and imports and loads it once.

Run as: trial.py BACKEND WHEEL NEEDED_WHEEL...
The container lacks what the wheel needs only at run time. So this reports just the failures that no
image could mend: a library of the stack's own wheels that is not found, and an undefined symbol.
"""

import importlib
import json
import re
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from importlib import metadata
from pathlib import Path

import loading

_MISSING = re.compile(r"([^\s/]+): cannot open shared object file")


class _Built(loading.Package):
    """The built wheel. Its metadata lacks its dependencies, as kiln writes the pins later."""

    needs: list[loading.Package]

    def required(self) -> Iterator[loading.Package]:
        return iter(self.needs)


def _distribution(wheel: str) -> metadata.Distribution:
    return metadata.distribution(Path(wheel).name.partition("-")[0])


def _lacks_package(package: _Built, module: str) -> bool:
    """Whether the import stops at a Python package, before it may load further libraries."""
    # Users import torch before an extension of it.
    package.import_all(package.needs)
    try:
        importlib.import_module(module)
    except ModuleNotFoundError as error:
        return (error.name or "").partition(".")[0] != module
    return False


def failures(package: _Built, backend: str) -> Iterator[list[str]]:
    """Yields each failure as the library or module, the cause, and the missing library if any."""
    imports = {top: loading.apart(partial(_lacks_package, package, top)) for top in package.tops()}
    if any(lacks for lacks, _ in imports.values()):
        return
    held = {Path(name).name for each in (package, *package.needs) for name in each.files}
    causes = loading.problems(package, backend) or {top: e for top, (_, e) in imports.items()}
    for name, cause in causes.items():
        missing = "".join(_MISSING.findall(cause)[:1])
        if missing in held:
            where = "a wheel of this build has it, but no RUNPATH leads there"
            yield [name, f"{cause[:500]} ({where})", missing]
        elif "undefined symbol" in cause:
            yield [name, cause[:500], ""]


def main(backend: str, wheel: str, *needs: str) -> None:
    # Kiln's scripts must not hide a module of the same name.
    sys.path.remove(str(Path(__file__).parent))
    del sys.modules["loading"]
    pip = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--no-compile"]
    if subprocess.run([*pip, "--force-reinstall", wheel]).returncode:
        # Kiln's checks of the wheel or the image will say why.
        return
    importlib.invalidate_caches()
    package = _Built(_distribution(wheel), is_ours=True)
    package.needs = [loading.Package(_distribution(each)) for each in needs]
    for failure in failures(package, backend):
        print(f"kiln-unloadable {json.dumps(failure)}")
    # The builder caches all that the container holds at its end.
    for path in package.files.values():
        if ".so" in path.name:
            path.unlink(missing_ok=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
