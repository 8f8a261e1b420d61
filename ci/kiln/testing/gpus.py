"""What Docker must be told for a container to see GPUs."""

import re
from dataclasses import dataclass
from typing import Any

from kiln.errors import InputError


@dataclass(frozen=True)
class Gpus:
    backend: str
    # Numbers or UUIDs. None is all.
    devices: tuple[str, ...] | None

    @classmethod
    def parse(cls, text: str, backend: str) -> "Gpus":
        if backend == "cpu":
            raise InputError("--gpus: this variant is for the CPU", "Leave it out.")
        if not re.fullmatch(r"all|[\w-]+(?:,[\w-]+)*", text):
            raise InputError(
                f"--gpus {text} is no list of GPUs", "Write all, or a list such as 0,1."
            )
        return cls(backend, None if text == "all" else tuple(dict.fromkeys(text.split(","))))

    def require(self, name: str, count: int) -> None:
        if self.devices is not None and len(self.devices) < count:
            raise InputError(
                f'"{name}" needs {count} GPUs, and --gpus names {len(self.devices)}', "Name more."
            )

    @property
    def env(self) -> dict[str, str]:
        chosen = self.backend == "rocm" and self.devices
        return {"ROCR_VISIBLE_DEVICES": ",".join(chosen)} if chosen else {}

    @property
    def host_config(self) -> dict[str, Any]:
        if self.backend == "rocm":
            return {"devices": ["/dev/kfd", "/dev/dri"], "group_add": ["video"]}
        which = {"Count": -1} if self.devices is None else {"DeviceIDs": list(self.devices)}
        return {"device_requests": [{"Capabilities": [["gpu"]], **which}]}

    @property
    def options(self) -> list[str]:
        """The same for `docker run`."""
        if self.backend == "rocm":
            devices = ["--device=/dev/kfd", "--device=/dev/dri", "--group-add=video"]
            return [*devices, *(f"--env={name}={value}" for name, value in self.env.items())]
        return ["--gpus=" + (f'"device={",".join(self.devices)}"' if self.devices else "all")]

    @property
    def advice(self) -> str:
        if self.backend == "rocm":
            return "Docker's machine needs AMD's kernel driver, with /dev/kfd and /dev/dri."
        return "Docker's machine needs NVIDIA's driver and its Container Toolkit."
