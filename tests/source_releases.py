"""Other people's projects, from their source releases on the package index."""

import shutil

from support import commit, kiln

from kiln.host.mirrors import host_settings
from kiln.sources.index import Index


def checkout(release, work):
    """The release's files, as the first commit of a repository."""
    index = Index(host_settings())
    ((name, sha256),) = index.files(release, "sdist").items()
    index.download(release, name, sha256, work / name)
    shutil.unpack_archive(work / name, work / "release", filter="data")
    (folder,) = (work / "release").iterdir()
    shutil.rmtree(folder / ".git", ignore_errors=True)
    for pointer in list(folder.rglob(".git")):
        pointer.unlink()
    commit(folder, {})
    return folder


def adopted(release, work, *options, edit=str):
    """`edit` changes the text of the stack that init wrote."""
    folder = checkout(release, work)
    kiln("init", *options, cwd=folder)
    (folder / "kiln.yaml").write_text(edit((folder / "kiln.yaml").read_text()))
    kiln("lock", cwd=folder)
    return folder


def add_to_engine(project, line):
    stack = project / "kiln.yaml"
    stack.write_text(stack.read_text().replace("\nengine:\n", f"\nengine:\n  {line}\n"))
