"""What a build needs from its environment. None of it enters a key, an image or a receipt."""

import json
import re
import ssl
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol

from kiln.errors import InputError
from kiln.masking import secrets_of, spellings, with_scheme, without_login

# BuildKit refuses a larger secret.
_SECRET_LIMIT = 500 * 1024
# The prefix of the variables that hold the addresses of named indexes.
INDEX_VARIABLE = "KILN_INDEX_"
# The addresses of mirrors of conda-forge and of cargo's default registry.
CONDA_CHANNEL, CARGO_REGISTRY = "KILN_CONDA_CHANNEL", "KILN_CARGO_REGISTRY"


class SccacheAccess(Protocol):
    """sccache's access to S3, as its credentials are renewed. See kiln.store.sccache."""

    # Every credential that was handed out, and the name of its variable.
    given: dict[str, str]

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
            "kiln-mask": _sed_script(secrets_of(env)),
        }
        return {name: content for name, content in files.items() if content}

    def with_sccache(self, access: SccacheAccess) -> "Settings":
        return replace(self, sccache=access.env(), sccache_access=access)

    def without_logins(self) -> "Settings":
        """These settings with no login in an address, for containers that run others' commands."""
        env = {name: with_scheme(name, url) for name, url in self.env.items()}
        return replace(self, env={n: without_login(url, literal=True) for n, url in env.items()})

    def for_commands(self, *, online: bool) -> "Settings":
        """The settings for a project's build or tests. Offline, they get no mirror or proxy.

        Kiln's own variables are for installing an image's packages, so they lose their logins.
        """
        public = self.without_logins().env
        env = {n: public[n] if n.startswith("KILN_") else url for n, url in self.env.items()}
        return replace(self, env=env if online else {})

    def granted(self, names: Iterable[str]) -> str:
        """The content of /run/secrets/kiln-secrets, for a step that may see these secrets."""
        return json.dumps({name: self.secrets[name] for name in names})

    def tls(self) -> ssl.SSLContext:
        context = ssl.create_default_context()
        if self.ca_bundle:
            context.load_verify_locations(cadata=self.ca_bundle.encode("ascii", "ignore").decode())
        return context


def _sed_script(secrets: Iterable[str]) -> str:
    """Masks these secrets in the output of docker/install.sh, whose image may have no Python."""
    forms = (form.decode() for form in spellings(secrets) if b"\n" not in form)
    escaped = (re.sub(r"[][\\/.*^$]", r"\\\g<0>", form) for form in forms)
    return "".join(f"s/{form}/***/g\n" for form in escaped)
