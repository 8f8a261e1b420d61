"""Fetches Debian 13's source packages from this machine's mirror."""

import shutil
import subprocess
import tempfile
from pathlib import Path

from kiln.host import bootstrap

# Whether each gets Debian's patches. torch needs them, as its tree has no submodules.
PACKAGES = {"gloo": True, "pytorch": True, "pytorch-vision": False, "pytorch-audio": False}


def checks_validity() -> bool:
    """Whether this machine's apt refuses an index that has expired, as an old mirror's has."""
    ask = ["apt-config", "shell", "CHECK", "Acquire::Check-Valid-Until/b"]
    return "false" not in subprocess.check_output(ask, text=True)


def fetch(folder: Path) -> None:
    """Unpack each package that `folder` lacks, under its name."""
    if not (missing := [name for name in PACKAGES if not (folder / name).exists()]):
        return
    folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        work = Path(scratch)
        (work / "lists" / "partial").mkdir(parents=True)
        entry = f"deb-src [signed-by={bootstrap.KEYRING}] {bootstrap.debian_mirror()} trixie main\n"
        (work / "sources.list").write_text(entry)
        apt = ["apt-get", "-qq", f"-oDir::Etc::SourceList={work / 'sources.list'}"]
        apt += ["-oDir::Etc::SourceParts=-", f"-oDir::State::Lists={work / 'lists'}"]
        apt += [f"-oDir::Cache={work}", "-oAPT::Sandbox::User=root"]
        subprocess.run([*apt, "update", "--error-on=any"], check=True)
        for name in missing:
            print(f"Fetching Debian's {name}")
            _unpack(apt, name, work / name).rename(folder / name)


def _unpack(apt: list[str], name: str, work: Path) -> Path:
    work.mkdir()
    if PACKAGES[name]:
        subprocess.run([*apt, "source", name], cwd=work, check=True)
    else:
        subprocess.run(
            [*apt, "source", "--tar-only", "--download-only", name], cwd=work, check=True
        )
        subprocess.run(["tar", "-xf", *work.glob("*.orig.tar.*")], cwd=work, check=True)
    (tree,) = filter(Path.is_dir, work.iterdir())
    # What quilt keeps to undo the patches.
    shutil.rmtree(tree / ".pc", ignore_errors=True)
    # All of an archive is source, also what git was told to add in spite of these.
    for path in tree.rglob(".gitignore"):
        path.unlink()
    return tree
