"""Opens the stores that a command names, or else this machine's own."""

from collections.abc import Mapping, Sequence

from kiln.host.logins import host_login
from kiln.host.mirrors import host_settings
from kiln.host.state import cache_dir
from kiln.oci.registry import Registries
from kiln.s3.location import S3Location
from kiln.settings import Settings
from kiln.sources.fetcher import Fetcher
from kiln.sources.git import HostGit
from kiln.store.directory import DirectoryStore, FolderCopies
from kiln.store.layered import Stores, open_store

# MERGED: (clients) The registry client, the fetcher and a build's settings, with this machine's
# MERGED: logins.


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


# MERGED: (stores)


def default_store() -> str:
    return str(cache_dir() / "store")


def open_stores(own: str | None, others: Sequence[str] | None = None) -> Stores:
    copies = FolderCopies(DirectoryStore(cache_dir() / "copies"))
    return Stores(open_store(own or default_store()), [*map(open_store, others or ())], copies)
