"""Reads this machine's own mirrors, proxies and CA bundle."""

import configparser
import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import yaml

from kiln import process
from kiln.errors import InputError
from kiln.host.state import HostState
from kiln.settings import CARGO_REGISTRY, CONDA_CHANNEL, INDEX_VARIABLE, Settings

_PROXIES = ("http_proxy", "https_proxy", "no_proxy")
_APT_LISTS = Path("/var/lib/apt/lists")
_SYSTEM_CA_BUNDLES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt")


def host_settings(secrets: Mapping[str, str] | None = None, jobs: int | None = None) -> Settings:
    pip = _pip_options()
    env = {
        "PIP_INDEX_URL": _first("PIP_INDEX_URL", "UV_DEFAULT_INDEX") or pip.get("index-url", ""),
        "PIP_EXTRA_INDEX_URL": _first("PIP_EXTRA_INDEX_URL") or pip.get("extra-index-url", ""),
        "PIP_TRUSTED_HOST": _first("PIP_TRUSTED_HOST") or pip.get("trusted-host", ""),
        **{name: _first(name, name.upper()) for name in _PROXIES},
        **debian_mirrors(),
        CONDA_CHANNEL: _first(CONDA_CHANNEL) or _conda_channel(),
        CARGO_REGISTRY: _first(CARGO_REGISTRY) or _cargo_registry(),
        **{name: url for name, url in os.environ.items() if name.startswith(INDEX_VARIABLE)},
    }
    return Settings(
        env={name: " ".join(value.split()) for name, value in env.items() if value},
        ca_bundle=_ca_bundle(pip.get("cert", "")),
        secrets=secrets or {},
        jobs=jobs,
        image_overrides=HostState.load().image_overrides(),
    )


def debian_mirrors() -> dict[str, str]:
    """The archives that this machine's apt uses, unless the variables name others."""
    found: dict[str, str] = {}
    names = {"Debian": "KILN_DEBIAN_MIRROR", "Debian-Security": "KILN_DEBIAN_SECURITY_MIRROR"}
    for label, uri in _apt_archives():
        # Debian's cloud images keep their mirrors in a file, one on each line.
        if uri.startswith("mirror+file:"):
            with suppress(OSError):
                listed = Path(uri.removeprefix("mirror+file:")).read_text().split()
                uri = next((word for word in listed if word.startswith("http")), uri)
        if label in names and uri.startswith(("http://", "https://")):
            found.setdefault(names[label], uri)
    chosen = {name: _first(name) for name in names.values() if _first(name)}
    return chosen if names["Debian"] in chosen else found | chosen


def _apt_archives() -> Iterator[tuple[str, str]]:
    """The label and address of each. Asked for labels, apt would first parse every package list."""
    options = ["-oDir::State::Lists=/nonexistent", "-oDir::State::status=/dev/null"]
    options += ["-oDir::Cache::pkgcache=", "-oDir::Cache::srcpkgcache=", "--no-release-info"]
    fields = "--format=$(FILENAME)\t$(METAKEY)\t$(REPO_URI)"
    listing = process.run(["apt-get", "indextargets", *options, fields]).output
    for file, key, uri in re.findall("(.*)\t(.*)\t(.*)", listing):
        stem = Path(file).name.removesuffix(key.replace("/", "_"))
        for name in ("InRelease", "Release"):
            with suppress(OSError), (_APT_LISTS / f"{stem}{name}").open(errors="replace") as stream:
                yield from (
                    (label, uri) for label in re.findall("(?m)^Label: (.*)", stream.read(999))
                )


def _conda_channel() -> str:
    """Most builds use neither conda nor cargo, so settings that cannot be read stop nothing."""
    for file in filter(None, (_first("CONDARC"), "~/.condarc", "~/.mambarc")):
        with suppress(OSError, yaml.YAMLError, AttributeError):
            options = yaml.safe_load(Path(file).expanduser().read_bytes())
            own = (options.get("custom_channels") or {}).get("conda-forge")
            if site := own or options.get("channel_alias"):
                return f"{site.removesuffix('/')}/conda-forge"
    return ""


def _cargo_registry() -> str:
    home = Path(_first("CARGO_HOME") or Path.home() / ".cargo")
    for name in ("config.toml", "config"):
        with suppress(OSError, ValueError, KeyError, TypeError):
            options = tomllib.loads((home / name).read_text("utf-8-sig"))
            mirror = options["source"]["crates-io"]["replace-with"]
            if mirror in options["source"]:
                return str(options["source"][mirror]["registry"])
            return str(options["registries"][mirror]["index"])
    return ""


def _first(*variables: str) -> str:
    return next((os.environ[name] for name in variables if os.environ.get(name)), "")


def _pip_options() -> dict[str, str]:
    config_home = Path(_first("XDG_CONFIG_HOME") or Path.home() / ".config")
    files: list[str | Path] = [
        "/etc/xdg/pip/pip.conf",
        "/etc/pip.conf",
        Path.home() / ".pip" / "pip.conf",
    ]
    files += [config_home / "pip" / "pip.conf", _first("PIP_CONFIG_FILE")]
    parser = configparser.RawConfigParser(strict=False)
    try:
        parser.read(files)
    except configparser.Error as error:
        raise InputError(f"pip's settings cannot be read: {error}", "Fix that file.") from error
    return {
        name.replace("_", "-"): value
        for section in ("global", "install")
        if parser.has_section(section)
        for name, value in parser.items(section)
    }


def _ca_bundle(pip_cert: str) -> str:
    chosen = _first("KILN_CA_BUNDLE", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "PIP_CERT") or pip_cert
    path = chosen or next((name for name in _SYSTEM_CA_BUNDLES if Path(name).is_file()), "")
    try:
        return Path(path).read_text(errors="replace") if path else ""
    except OSError as error:
        raise InputError(
            f"the CA bundle {path} cannot be read: {error.strerror}",
            "Set KILN_CA_BUNDLE to a file of PEM certificates.",
        ) from error
