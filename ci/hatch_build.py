"""Writes the commit into a wheel or an sdist of kiln, for the receipts of the installed kiln."""

import compileall
import json
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

FILE = "revision.json"
# The same as in kiln.plan.revision, which cannot be imported without kiln's dependencies.
WATCHED = ("ci/kiln", "ci/stacks", "docker", "bake", "pyproject.toml", "requirements")
# Python runs this line as it starts. /runtime is the entry point of a Dagger module's container.
STARTUP = (
    "import sys; sys.orig_argv[1:2] == ['/runtime'] and __import__('_kiln_shortcut').begin()\n"
)


class RevisionHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self.folder = tempfile.TemporaryDirectory()
        file = Path(self.root, FILE)
        if version != "editable" and Path(self.root, ".git").exists():
            head, status = self.git("rev-parse", "HEAD"), self.git("status", "-s", "--", *WATCHED)
            file = Path(self.folder.name, FILE)
            file.write_text(json.dumps({"commit": head, "dirty": bool(status)} if head else {}))
        if version == "editable" and "DAGGER_MODULE" in os.environ:
            self.prepare_module(build_data)
        if file.exists():
            target = f"kiln/data/{FILE}" if self.target_name == "wheel" else FILE
            build_data["force_include"][str(file)] = target

    def prepare_module(self, build_data: dict[str, Any]) -> None:
        """Dagger starts a module for each function: see kiln.dagger_module.shortcut."""
        for folder in ("ci/kiln", "sdk/src"):
            compileall.compile_dir(Path(self.root, folder), quiet=2)
        (file := Path(self.folder.name, "_kiln_startup.pth")).write_text(STARTUP)
        build_data["force_include_editable"][str(file)] = file.name
        shortcut = Path(self.root, "ci/kiln/dagger_module/shortcut.py")
        build_data["force_include_editable"][str(shortcut)] = "_kiln_shortcut.py"

    def finalize(self, *_: Any) -> None:
        self.folder.cleanup()

    def git(self, *arguments: str) -> str:
        try:
            return subprocess.check_output(["git", *arguments], cwd=self.root, text=True).strip()
        except (OSError, subprocess.CalledProcessError):
            return ""
