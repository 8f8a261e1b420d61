"""The search for a build's secrets and cache settings in the artifacts that it makes."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO

from kiln.errors import KilnError
from kiln.masking import Mask, secrets_of
from kiln.settings import Settings

# A shorter value turns up in any large file by chance.
_SHORTEST = 8
_CREDENTIALS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_PLACES = ("SCCACHE_BUCKET", "SCCACHE_ENDPOINT")


@dataclass(frozen=True)
class Secrets:
    # Each secret value -> its description for messages, which must never show the value.
    values: dict[bytes, str] = field(repr=False)

    @classmethod
    def of(cls, settings: Settings) -> "Secrets":
        found = {value.strip(): what for value, what in _known(settings)}
        return cls({v.encode(): what for v, what in found.items() if len(v) >= _SHORTEST})

    def mask(self) -> Mask:
        return Mask((value.decode() for value in self.values), _SHORTEST)

    def also(self, value: bytes, what: str) -> "Secrets":
        return Secrets(self.values | {value: what})

    def refuse_in(self, stream: IO[bytes], where: str, start: bytes = b"") -> None:
        """Raise if the stream holds a secret. `start` is what the caller has read of it already."""
        if not self.values:
            return
        overlap, window = max(map(len, self.values)), start
        while True:
            chunk = stream.read(1 << 20)
            window = window[-max(overlap, len(start)) :] + chunk
            for value, what in self.values.items():
                if value in window:
                    raise leak(where, what)
            if not chunk:
                return


def leak(where: str, what: str) -> KilnError:
    return KilnError(
        f"{where} holds {what}",
        "Keep the build from writing it there. The builder's own cache may still hold it.",
    )


def _known(settings: Settings) -> Iterator[tuple[str, str]]:
    for value, name in secrets_of(settings.secrets).items():
        yield value, f"the password in the secret {name}"
    for name, value in settings.secrets.items():
        yield value, f"the secret {name}"
    for name, value in settings.sccache.items():
        if name in _CREDENTIALS:
            yield value, f"sccache's {name}"
        elif name in _PLACES:
            yield f"{name}={value}", f"the setting {name}"
    for value, name in settings.sccache_access.given.items() if settings.sccache_access else ():
        yield value, f"sccache's {name}"
    for value, name in secrets_of(settings.env).items():
        yield value, f"the password in {name}"
