"""Reads a call's mirrors, logins and credentials.

They come from the constructor's arguments, then from the project's .env file, and then from what
the Dagger engine gives each of its containers.
"""

import asyncio
import os
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import dagger

from kiln.dagger_module.inputs import ModuleInputs
from kiln.errors import InputError
from kiln.files import write_private
from kiln.oci.reference import Login, Reference
from kiln.settings import CARGO_REGISTRY, CONDA_CHANNEL, INDEX_VARIABLE, Settings

# It is in memory, so that no snapshot of the function's container holds it.
_AWS_FILE = Path("/dev/shm/kiln-aws-credentials")
_AWS_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_RENEW_SECONDS = 300
# The event loop keeps no task alive by itself.
_tasks: list[asyncio.Task[None]] = []

_PROXIES = ("http_proxy", "https_proxy", "no_proxy")
_MIRRORS = {
    *("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "PIP_TRUSTED_HOST", *_PROXIES),
    *("KILN_DEBIAN_MIRROR", "KILN_DEBIAN_SECURITY_MIRROR", CONDA_CHANNEL, CARGO_REGISTRY),
}
# Other names of those. Dagger's SDK sets UV_INDEX_URL to the index that installs the module.
_ALIASES = {
    **{name.upper(): name for name in _PROXIES},
    **dict.fromkeys(("UV_DEFAULT_INDEX", "UV_INDEX_URL"), "PIP_INDEX_URL"),
    "UV_EXTRA_INDEX_URL": "PIP_EXTRA_INDEX_URL",
}
# Dagger reads a constructor's argument from .env only if its name has no further underscore.
_UNDERSCORED = ("CA_BUNDLE", "GIT_DIR", "IMAGE_OVERRIDES", "READ_IMAGE_STORE", "READ_STORE")
IMAGE_STORE = "KILN_IMAGE_STORE"
# The engine puts its custom certificates here, and adds them to the system's bundle.
_CUSTOM_CA = Path("/usr/local/share/ca-certificates")
_SYSTEM_CA = Path("/etc/ssl/certs/ca-certificates.crt")


def read_dotenv(file: Path) -> dict[str, str]:
    """The variables of a .env file. It may be another program's, so an odd line is skipped."""
    found = {}
    for line in file.read_text("utf-8-sig", "replace").splitlines() if file.is_file() else ():
        if entry := re.fullmatch(r"\s*(?:export\s+)?(\w+)=(.*)", line):
            with suppress(ValueError):
                found[entry[1]] = " ".join(shlex.split(re.sub(r"\s#[^'\"]*$", "", entry[2])))
    return found


def dotenv_warnings(dotenv: Mapping[str, str]) -> list[str]:
    """Names each setting in a .env file that neither Dagger nor the module can use."""
    names = (name for name in _UNDERSCORED if f"KILN_{name}" in dotenv)
    spelled = {f"KILN_{name}": f"KILN_{name.replace('_', '')}" for name in names}
    warnings = [
        f"Dagger ignores {wrong} in .env. Write it as {right}"
        for wrong, right in spelled.items()
        if right not in dotenv
    ]
    return warnings + [
        f"{name} in .env names a variable, which a module cannot see. Pass it in --mirrors"
        for name, value in dotenv.items()
        if _is_mirror(name) and "$" in value
    ]


async def read_settings(inputs: ModuleInputs, dotenv: Mapping[str, str]) -> Settings:
    overrides = _pairs(inputs.image_overrides.split(), "--image-overrides", r"\S+")
    project = {n: value for n, value in dotenv.items() if _is_mirror(n) and "$" not in value}
    engine = {name: value for name, value in os.environ.items() if name in _ALIASES}
    given = await variables(inputs.mirrors, "--mirrors")
    env = {**_unaliased(engine), **_unaliased(project), **_unaliased(given)}
    # The registry client reads these. No tunnel to the caller's machine uses https.
    os.environ.update({name: env[name] for name in ("https_proxy", "no_proxy") if name in env})
    return Settings(
        env=env,
        ca_bundle=await inputs.ca_bundle.contents() if inputs.ca_bundle else _engines_bundle(),
        image_overrides={_image(name): _image(other) for name, other in overrides.items()},
    )


async def read_logins(secret: dagger.Secret | None) -> dict[str, Login]:
    pairs = await variables(secret, "--logins", r"[\w.:\[\]-]+")
    return {registry: Login(*text.partition(":")[::2]) for registry, text in pairs.items()}


async def variables(
    secret: dagger.Secret | None, option: str, name: str = r"[A-Za-z_]\w*"
) -> dict[str, str]:
    """The NAME=value lines of the secret that `option` gave."""
    lines = (await secret.plaintext()).lstrip("\ufeff").splitlines() if secret else []
    entries = [line for line in lines if line.strip() and not line.startswith("#")]
    return _pairs(entries, option, name)


async def start_aws(secret: dagger.Secret | None) -> None:
    """Gives boto3 the `--aws` secret. This process serves one call, so its variables can be set."""
    given = await variables(secret, "--aws")
    settings = {name: value for name, value in given.items() if name not in _AWS_KEYS}
    os.environ.update({"AWS_EC2_METADATA_DISABLED": "true", **settings})

    async def keep_renewing() -> None:
        while True:
            await asyncio.sleep(_RENEW_SECONDS)
            await renew_aws(secret)

    if _write_aws(given) and not _tasks:
        os.environ["AWS_SHARED_CREDENTIALS_FILE"] = str(_AWS_FILE)
        _tasks.append(asyncio.create_task(keep_renewing()))


async def renew_aws(secret: dagger.Secret | None) -> None:
    """Dagger reads a file:// secret, or runs a cmd:// one, each time that it is asked for it.

    If that fails, the last credentials stay, and may still be good.
    """
    with suppress(InputError, dagger.DaggerError):
        _write_aws(await variables(secret, "--aws"))


def _write_aws(given: dict[str, str]) -> bool:
    lines = [f"{name.lower()}={given[name]}\n" for name in _AWS_KEYS if given.get(name)]
    if lines:
        write_private(_AWS_FILE, "".join(["[default]\n", *lines]).encode())
    return bool(lines)


def _is_mirror(name: str) -> bool:
    return _ALIASES.get(name, name) in _MIRRORS or name.startswith(INDEX_VARIABLE)


def _unaliased(env: Mapping[str, str]) -> dict[str, str]:
    """The same settings under kiln's own names, which win over an alias."""
    aliased = {_ALIASES[name]: value for name, value in env.items() if name in _ALIASES}
    return aliased | {name: value for name, value in env.items() if name not in _ALIASES}


def _engines_bundle() -> str:
    has_custom = _CUSTOM_CA.is_dir() and any(_CUSTOM_CA.iterdir())
    return _SYSTEM_CA.read_text("utf-8", "replace") if has_custom and _SYSTEM_CA.is_file() else ""


def _image(text: str) -> str:
    try:
        return str(Reference.parse(text))
    except ValueError as error:
        raise InputError.of_value("--image-overrides", error) from None


def _pairs(entries: list[str], option: str, name: str) -> dict[str, str]:
    for number, entry in enumerate(entries, 1):
        if not re.match(f"{name}=", entry):
            raise InputError(f"{option}: entry {number} is not NAME=value", "Correct it.")
    return dict(entry.split("=", 1) for entry in entries)
