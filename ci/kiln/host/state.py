"""What kiln keeps on this machine: its folders, its unpacked programs, and host.json."""

import os
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from kiln.errors import InputError
from kiln.files import write_text

_KEPT_DAYS = 14
# Where Debian's packages put the programs that `kiln host up` unpacks.
PROGRAM_DIRS = ("usr/bin", "usr/sbin", "usr/libexec/docker/cli-plugins")


class Daemon(BaseModel):
    """A process that `kiln host up` started."""

    pid: int
    identity: str | None

    @classmethod
    def of(cls, pid: int) -> "Daemon":
        return cls(pid=pid, identity=_identity(pid))

    @property
    def running(self) -> bool:
        return self.identity is not None and _identity(self.pid) == self.identity


class HostState(BaseModel):
    """host.json: the record of what `kiln host up` set up."""

    format: Literal[1] = 1
    engine: Daemon | None = None
    registry: Daemon | None = None
    # The registry's container, if it runs on the user's Docker and not as a process.
    registry_container: str | None = None
    registry_port: int | None = None
    # Image -> REPOSITORY@DIGEST of its override in the local registry. host.json fixes the name.
    stand_ins: dict[str, str] = {}
    # The CPU architectures that kiln registered QEMU for.
    emulators: list[str] = []

    @classmethod
    def load(cls) -> "HostState":
        path = host_dir() / "host.json"
        try:
            return cls.model_validate_json(path.read_bytes())
        except FileNotFoundError:
            return cls()
        except ValidationError as error:
            raise InputError(
                f"{path} is damaged, or a newer kiln wrote it",
                "Upgrade kiln, or delete the file and run: kiln host up",
            ) from error

    def save(self) -> None:
        write_text(host_dir() / "host.json", self.model_dump_json(indent=2) + "\n")

    @property
    def docker_host(self) -> str | None:
        """The private engine's address, while it runs."""
        running = self.engine is not None and self.engine.running
        return f"unix://{host_dir() / 'docker.sock'}" if running else None

    @property
    def registry_address(self) -> str:
        return f"127.0.0.1:{self.registry_port}"

    def image_overrides(self) -> dict[str, str]:
        return {image: f"{self.registry_address}/{at}" for image, at in self.stand_ins.items()}


def cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kiln"


def host_dir() -> Path:
    if chosen := os.environ.get("KILN_HOST_DIR"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "kiln"


def new_log_folder(label: str) -> Path:
    """Logs outlive a build, and stay out of its output folder."""
    root = pruned("logs")
    return Path(tempfile.mkdtemp(prefix=f"{time.strftime('%Y%m%d-%H%M%S')}-{label}-", dir=root))


def refused_folder(label: str) -> Path:
    """Holds each step's latest refused output, so it does not grow with each try."""
    return pruned("refused") / label


def source_copies(label: str) -> Path:
    """Holds the sources that a variant's steps last got. A checkout's files may be private."""
    (root := pruned("sources")).chmod(0o700)
    return root / label


def environments_folder() -> Path:
    """Holds the other revisions of kiln that `kiln reproduce --kiln` has installed."""
    return pruned("environments")


def pruned(name: str) -> Path:
    """Returns a folder of the cache, after deleting its entries that are two weeks old."""
    root = cache_dir() / name
    root.mkdir(parents=True, exist_ok=True)
    for old in root.iterdir():
        with suppress(FileNotFoundError):
            if time.time() - old.stat().st_mtime > _KEPT_DAYS * 86400:
                shutil.rmtree(old, ignore_errors=True)
    return root


def program_dirs() -> list[Path]:
    return [host_dir() / "programs" / folder for folder in PROGRAM_DIRS]


def search_path() -> str:
    return os.pathsep.join([*map(str, program_dirs()), os.environ.get("PATH", os.defpath)])


def unpacked(program: str) -> Path | None:
    return next((d / program for d in program_dirs() if (d / program).is_file()), None)


def _identity(pid: int) -> str | None:
    """The boot id and start time of a process, which a later one with its pid lacks."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return None
    return None if fields[0] == "Z" else f"{boot}/{fields[19]}"
