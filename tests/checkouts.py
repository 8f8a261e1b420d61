"""A checkout with every kind of file that git and .gitignore disagree about."""

from support import commit, git, python_project, write

TOOLCHAIN = f"{{extends: debian-cpu, image: 'localhost/fake@sha256:{'0' * 64}'}}"
# What a build of `awkward_checkout` must see.
SOURCE_FILES = {
    ".gitignore",
    ".gitmodules",
    "dist/bundle.js",
    "new/file.c",
    "pyproject.toml",
    "solo/__init__.py",
    "table.inc",
    "vendor/lib/.gitignore",
    "vendor/lib/.gitmodules",
    "vendor/lib/index/deep.inc",
    "vendor/lib/kept.log",
    "vendor/lib/models/models.h",
    "vendor/lib/models/new.h",
}


def update_submodules(folder):
    git(
        folder,
        "-c",
        "protocol.file.allow=always",
        "submodule",
        "-q",
        "update",
        "--init",
        "--recursive",
    )


def add_submodule(folder, repository, path):
    git(
        folder, "-c", "protocol.file.allow=always", "submodule", "-q", "add", "-f", repository, path
    )


def track(folder, files):
    """Commit files whatever ignores them."""
    if not (write(folder, files) / ".git").exists():
        git(folder, "init", "--quiet", "--initial-branch=main")
    git(folder, "add", "--force", "--", *files)
    return commit(folder, {})


def stack(source="{path: .}", more="", toolchain=TOOLCHAIN):
    text = f"name: solo\nvariants: {{cpu: {{toolchain: {toolchain}}}}}\ncomponents:\n"
    return {"kiln.yaml": f"{text}  solo:\n    source: {source}\n    {more}\n"}


def awkward_checkout(folder, files=None):
    track(folder / "deep", {"deep.inc": "1"})
    track(folder / "lib", {".gitignore": "*.log", "kept.log": "1", "models/models.h": "1"})
    add_submodule(folder / "lib", "../deep", "index")
    commit(folder / "lib", {})
    own = {".gitignore": "models/\n*.inc\n*.o\n/dist\n", "table.inc": "1", "dist/bundle.js": "1"}
    project = folder / "project"
    track(project, own | python_project("solo", folder=".") | (files or stack()))
    add_submodule(project, "../lib", "vendor/lib")
    commit(project, {})
    (project / ".git/info").mkdir(exist_ok=True)
    (project / ".git/info/exclude").write_text("notes.txt\n")
    return fill(project)


def fill(project):
    """Check out the submodules, and add untracked files, of which two are source."""
    update_submodules(project)
    untracked = ["new/file.c", "new/file.o", "other.inc", "notes.txt", "dist/other.js"]
    untracked += ["vendor/lib/models/new.h", "vendor/lib/other.log", "solo/__pycache__/a.pyc"]
    return write(project, dict.fromkeys([*untracked, "env/pyvenv.cfg", "env/lib/a.py"], "1"))
