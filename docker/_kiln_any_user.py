"""Gives Python a name, a home and a temporary folder, under any user id and on a read-only root.

Every Python of the image imports this as it starts. It changes nothing where all three exist.
"""

# Importing pathlib would slow every start.
# ruff: noqa: PTH110, PTH111, PTH112, PTH118, PTH120, PTH103, PTH208, PTH211
import os
import pwd

_TEMPORARY = ("/tmp", "/var/tmp", "/dev/shm")


def _is_writable(folder: str) -> bool:
    return os.path.isdir(folder) and os.access(folder, os.W_OK | os.X_OK)


def _temporary_folder() -> str | None:
    """One from which compiled kernels can be loaded, if there is one."""
    usable = list(filter(_is_writable, (os.environ.get("TMPDIR", ""), *_TEMPORARY)))
    return min(usable, key=lambda folder: os.statvfs(folder).f_flag & os.ST_NOEXEC, default=None)


def _mirror(old: str, new: str) -> None:
    """What is mounted in the old home, such as ~/.cache/huggingface, stays in reach."""
    os.makedirs(new, 0o700, exist_ok=True)
    for name in os.listdir(old) if os.access(old, os.R_OK) else ():
        path, link = os.path.join(old, name), os.path.join(new, name)
        if name in (".cache", ".config") and not _is_writable(path):
            _mirror(path, link)
        elif (old != "/" or name.startswith(".")) and not os.path.lexists(link):
            os.symlink(path, link)


def _name(uid: int) -> None:
    """/etc/passwd cannot be written, so the entry exists in Python and in the environment."""
    name, look_up = os.environ.setdefault("USER", f"user{uid}"), pwd.getpwuid
    home = os.environ.get("HOME", "/")
    entry = pwd.struct_passwd((name, "x", uid, os.getgid(), "", home, "/bin/sh"))
    pwd.getpwuid = lambda asked: entry if asked == uid else look_up(asked)


def _start() -> None:
    uid, home = os.getuid(), os.path.expanduser("~")
    if not (_is_writable(home) and _is_writable("/tmp")) and (folder := _temporary_folder()):
        if not _is_writable("/tmp"):
            os.environ.setdefault("TMPDIR", folder)
        # A home that the user may create is as good as one that exists.
        if not _is_writable(home if os.path.exists(home) else os.path.dirname(home)):
            os.environ["HOME"] = os.path.join(folder, f"home-{uid}")
            # Another process may be doing the same, and no failure here may stop Python.
            try:  # noqa: SIM105 (contextlib would slow every start)
                _mirror(home, os.environ["HOME"])
            except OSError:
                pass
    try:
        pwd.getpwuid(uid)
    except KeyError:
        _name(uid)


_start()
