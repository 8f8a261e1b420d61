"""`make proof-rocm`: installs kiln and copies the project into one folder, and runs prove.py there.

The build takes hours, so nothing that it runs stays in the checkout.
"""

import fcntl
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
CACHES = shutil.ignore_patterns("__pycache__", ".*_cache")


def state_folder() -> Path:
    home = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    return Path(os.environ.get("KILN_PROOF_DIR") or home / "kiln-proof-rocm").absolute()


def run(*command: str | Path) -> None:
    subprocess.run(command, check=True)


def install_kiln(venv: Path) -> None:
    """The checkout as it is now, with the versions that it is tested with."""
    pip = [sys.executable, "-m", "pip", "--quiet"]
    if not (venv / "bin" / "python").exists():
        run(sys.executable, "-m", "venv", "--without-pip", venv)
    with tempfile.TemporaryDirectory() as work:
        run(*pip, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", work, ROOT)
        (wheel,) = Path(work).glob("*.whl")
        pins = re.findall(r"(?m)^\w[^\\\n]*", (ROOT / "requirements" / "dev.txt").read_text())
        Path(work, "pins.txt").write_text("\n".join(pins))
        install = [*pip, "--python", str(venv / "bin" / "python"), "install"]
        run(*install, "--force-reinstall", "--no-deps", wheel)
        run(*install, "--constraint", Path(work, "pins.txt"), f"{wheel}[lock]")
    # The tests' S3 server looks for it there.
    weed, copy = Path(sys.prefix, "seaweedfs/bin/weed"), venv / "seaweedfs/bin/weed"
    if weed.exists() and not copy.exists():
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(weed, copy)


def copy_module(module: Path) -> None:
    """The Dagger module gives the same keys only if it is the same kiln."""
    shutil.rmtree(module, ignore_errors=True)
    module.mkdir()
    for name in json.loads((ROOT / "dagger.json").read_text())["include"]:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, module / name, ignore=CACHES)
        elif not name.startswith("!"):
            shutil.copy(ROOT / name, module)


def copy_project(project: Path) -> None:
    """The lock and the downloaded sources stay."""
    for folder in (ROOT / "engine", ROOT / "csrc", HERE / "patches"):
        shutil.rmtree(project / folder.name, ignore_errors=True)
    for folder in (ROOT / "engine", ROOT / "csrc"):
        shutil.copytree(folder, project / folder.name, ignore=CACHES)
    shutil.copytree(HERE, project, ignore=CACHES, dirs_exist_ok=True)
    shutil.copy(ROOT / "tests" / "s3_server.py", project)


def main() -> None:
    state = state_folder()
    state.mkdir(parents=True, exist_ok=True)
    lock = os.open(state / "pid", os.O_RDWR | os.O_CREAT)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        sys.exit(f"error: process {(state / 'pid').read_text().strip()} already runs in {state}")
    os.set_inheritable(lock, True)
    (state / "pid").write_text(f"{os.getpid()}\n")
    print(f"Installing kiln in {state}", flush=True)
    install_kiln(state / "venv")
    copy_module(state / "module")
    copy_project(state / "project")
    python = state / "venv" / "bin" / "python"
    os.chdir(state / "project")
    os.execv(python, [python, "-u", "prove.py", *sys.argv[1:]])


if __name__ == "__main__":
    main()
