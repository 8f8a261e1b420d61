"""What a build needs from its environment. None of it enters a key, an image or a receipt."""

import json
import re
import ssl
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol

from kiln.errors import InputError

# BuildKit refuses a larger secret.
_SECRET_LIMIT = 500 * 1024
# What the variables that hold a named index's address start with.
INDEX_VARIABLE = "KILN_INDEX_"
# The addresses of mirrors of conda-forge and of cargo's default registry.
CONDA_CHANNEL, CARGO_REGISTRY = "KILN_CONDA_CHANNEL", "KILN_CARGO_REGISTRY"


def hide_login(text: str, instead: str = "***@") -> str:
    """Of every address in the text."""
    return re.sub(r"://[^/\s]+@", f"://{instead}", text)


class SccacheAccess(Protocol):
    """sccache's access to S3, as its credentials are renewed. See kiln.store.sccache."""

    # Every credential that was handed out, and the name of its variable.
    given: dict[str, str]

    @property
    def can_renew(self) -> bool: ...

    def env(self) -> dict[str, str]: ...

    def sign(self, method: str, key: str) -> str | None: ...


@dataclass(frozen=True)
class Settings:
    # Mirrors and proxies, as the variables that the scripts in docker/ read.
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    ca_bundle: str = field(default="", repr=False)
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)
    jobs: int | None = None
    # The variables that put sccache on S3, credentials included.
    sccache: Mapping[str, str] = field(default_factory=dict, repr=False)
    # Images that cannot be pulled here, and the reference by digest to use for each.
    image_overrides: Mapping[str, str] = field(default_factory=dict)
    # Gives each step the variables of `sccache` anew.
    sccache_access: SccacheAccess | None = field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        for name, value in self.env.items():
            if "\n" in value:
                raise InputError(f"the setting {name} holds a line break", "Put it on one line.")
        if len(self.ca_bundle.encode()) > _SECRET_LIMIT:
            raise InputError(
                "the CA bundle is larger than the 500 KiB that a builder accepts",
                "Set KILN_CA_BUNDLE to a file with just the certificates that your mirrors need.",
            )

    def mounts(self) -> dict[str, str]:
        """The files that every container finds in /run/secrets."""
        env = {name: url for name, url in self.env.items() if not name.startswith(INDEX_VARIABLE)}
        env["KILN_JOBS"] = str(self.jobs or "")
        files = {
            "kiln-settings": "".join(f"{name}={value}\n" for name, value in env.items() if value),
            "kiln-ca": self.ca_bundle,
        }
        return {name: content for name, content in files.items() if content}

    def with_sccache(self, access: SccacheAccess) -> "Settings":
        return replace(self, sccache=access.env(), sccache_access=access)

    def without_logins(self) -> "Settings":
        """For containers that run someone else's commands."""
        return replace(self, env={name: hide_login(url, "") for name, url in self.env.items()})

    def granted(self, names: Iterable[str]) -> str:
        """The content of /run/secrets/kiln-secrets, for a step that may see these secrets."""
        return json.dumps({name: self.secrets[name] for name in names})

    def tls(self) -> ssl.SSLContext:
        context = ssl.create_default_context()
        if self.ca_bundle:
            context.load_verify_locations(cadata=self.ca_bundle.encode("ascii", "ignore").decode())
        return context
