"""Appends wheel layers to the system image. No container runs, so no builder leaves a trace."""

from collections.abc import Mapping, Sequence
from typing import Any

from kiln.execute.layers import WheelLayer
from kiln.oci.image import FOLDERS, FOREIGN, PACKAGES, SYSTEM_LABEL, Image
from kiln.plan.steps import VENV, WORKSPACE, AssemblyStep, Launch

_CREATED = "1980-01-01T00:00:00Z"
_DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def normalised(image: Image) -> Image:
    """An image as a builder exported it, less the builder's times and history."""
    config = {
        key: image.config[key]
        for key in ("architecture", "variant", "os", "config", "rootfs")
        if key in image.config
    }
    history = [{"created": _CREATED, "created_by": "kiln: system"} for _ in image.layers]
    return Image(config | {"created": _CREATED, "history": history}, image.layers)


def assemble(system: Image, layers: Sequence[WheelLayer], step: AssemblyStep) -> Image:
    settings = dict(system.config.get("config") or {})
    env = dict(variable.split("=", 1) for variable in settings.get("Env") or [])
    env |= {"VIRTUAL_ENV": VENV, "PATH": f"{VENV}/bin:{env.get('PATH', _DEFAULT_PATH)}"}
    env |= step.env
    for prefix in step.prefixes.values():
        env["PATH"] += f":{prefix}/bin"
        env["LD_LIBRARY_PATH"] = f"{prefix}/lib:{env.get('LD_LIBRARY_PATH', '')}".rstrip(":")
    settings["Env"] = [f"{name}={value}" for name, value in sorted(env.items())]
    settings["Labels"] = (
        (settings.get("Labels") or {}) | step.labels | {SYSTEM_LABEL: system.digest}
    )
    if step.entrypoint:
        settings["Entrypoint"] = list(step.entrypoint)
        settings.pop("Cmd", None)
    settings |= _launch_settings(step.launch, settings.get("ExposedPorts") or {})
    if step.files:
        settings["WorkingDir"] = WORKSPACE
    diff_ids = [*system.config["rootfs"]["diff_ids"], *(each.diff_id for each in layers)]
    history = [{"created": _CREATED, "created_by": f"kiln: {each.description}"} for each in layers]
    config = {k: v for k, v in system.config.items() if k not in (PACKAGES, FOREIGN, FOLDERS)} | {
        "config": settings,
        "rootfs": {"type": "layers", "diff_ids": diff_ids},
        "history": [*system.config["history"], *history],
    }
    return Image(config, (*system.layers, *(each.layer for each in layers)))


def _launch_settings(launch: Launch, ports: Mapping[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = {
        "Cmd": list(launch.cmd),
        "User": launch.user,
        "WorkingDir": launch.workdir,
        "ExposedPorts": {**ports, **{port: {} for port in launch.ports}},
    }
    if check := launch.healthcheck:
        times = {"Interval": check.interval, "Timeout": check.timeout}
        times["StartPeriod"] = check.start_period
        settings["Healthcheck"] = {
            "Test": list(check.command),
            **{name: seconds * 10**9 for name, seconds in times.items() if seconds},
            **({"Retries": check.retries} if check.retries else {}),
        }
    return {name: value for name, value in settings.items() if value}
