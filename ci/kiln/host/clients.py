"""The registry client, the fetcher and a build's settings, with this machine's logins."""

from collections.abc import Mapping

from kiln.host.folders import cache_dir
from kiln.host.logins import host_login
from kiln.host.mirrors import host_settings
from kiln.oci.registry import Registries
from kiln.settings import Settings
from kiln.sources.fetcher import Fetcher
from kiln.sources.git import HostGit
from kiln.store.location import S3Location


def host_registries() -> Registries:
    return Registries(host_settings().tls, host_login)


def host_fetcher(settings: Settings) -> Fetcher:
    return Fetcher(settings, HostGit(), host_login, cache_dir() / "downloads")


def build_settings(secrets: Mapping[str, str], jobs: int | None, sccache: str | None) -> Settings:
    settings = host_settings(secrets, jobs)
    if not sccache:
        return settings
    from kiln.store.sccache import SccacheBucket

    return settings.with_sccache(SccacheBucket(S3Location.parse(sccache)))
