"""Fetches upstream's archive of a Debian source package, from this machine's mirror."""

import subprocess
import tarfile

from kiln.host import bootstrap


def unpack(package, folder, suite="trixie"):
    """Returns the unpacked tree, which lies in `folder` under the package's name."""
    work = folder / ".apt"
    apt = [
        "apt-get",
        f"-oDir::Etc::SourceList={work}/sources.list",
        "-oDir::Etc::SourceParts=-",
        f"-oDir::State::Lists={work}/lists",
        f"-oDir::Cache={work}",
    ]
    if not work.exists():
        (work / "lists/partial").mkdir(parents=True)
        entry = (
            f"deb-src [signed-by={bootstrap.KEYRING}] {bootstrap.debian_mirror()} {suite} main\n"
        )
        (work / "sources.list").write_text(entry)
        subprocess.run([*apt, "update", "--error-on=any"], check=True)
    subprocess.run([*apt, "source", "--download-only", "--tar-only", package], cwd=work, check=True)
    (path,) = work.glob(f"{package}_*.orig.tar.*")
    with tarfile.open(path) as archive:
        archive.extractall(work / package, filter="data")
    return next((work / package).iterdir()).rename(folder / package)
