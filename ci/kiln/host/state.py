"""host.json: the record of what `kiln host up` set up."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from kiln.errors import InputError
from kiln.files import write_text
from kiln.host.folders import host_dir


def _identity(pid: int) -> str | None:
    """What tells a process from a later one with the same id: the boot and its start time."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return None
    return None if fields[0] == "Z" else f"{boot}/{fields[19]}"


class Daemon(BaseModel):
    pid: int
    identity: str | None

    @classmethod
    def of(cls, pid: int) -> "Daemon":
        return cls(pid=pid, identity=_identity(pid))

    @property
    def running(self) -> bool:
        return self.identity is not None and _identity(self.pid) == self.identity


class HostState(BaseModel):
    format: Literal[1] = 1
    engine: Daemon | None = None
    registry: Daemon | None = None
    # Set where the registry runs on the user's own Docker instead.
    registry_container: str | None = None
    registry_port: int | None = None
    # Image -> REPOSITORY@DIGEST of its override in the local registry. host.json fixes the name.
    stand_ins: dict[str, str] = {}
    # The machines that kiln registered QEMU for.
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
