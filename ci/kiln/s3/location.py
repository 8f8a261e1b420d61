"""An S3 address: s3://BUCKET/PREFIX?endpoint=URL&region=NAME&anonymous"""

import re
from dataclasses import dataclass
from urllib.parse import parse_qsl

from kiln.errors import InputError, choices

_OPTIONS = ("endpoint", "region", "anonymous")
_FORM = "Write it as s3://BUCKET/PREFIX, with ?endpoint=URL for a server other than AWS."


@dataclass(frozen=True)
class S3Location:
    bucket: str
    # Empty, or ending in a slash.
    prefix: str
    endpoint: str | None = None
    region: str | None = None
    anonymous: bool = False

    @classmethod
    def parse(cls, text: str) -> "S3Location":
        if "@" in text:
            raise InputError(
                "an S3 address holds credentials", "Give them as AWS's own variables or files."
            )
        match = re.fullmatch(r"s3://([a-z0-9][a-z0-9.-]+)(?:/([\w./=+-]*))?(?:\?(.*))?", text)
        if not match or ".." in (match[2] or "").split("/"):
            raise InputError(f"{text} is not an S3 address", _FORM)
        options = dict(parse_qsl(match[3] or "", keep_blank_values=True))
        for name in options:
            if name not in _OPTIONS:
                raise InputError(f'{text} has the unknown option "{name}"', choices(name, _OPTIONS))
        if not re.fullmatch(r"https?://[\w.:\[\]-]+/?", options.get("endpoint", "http://absent")):
            raise InputError(f"the endpoint of {text} is not an HTTP address", _FORM)
        if options.get("anonymous", "") not in ("", "true"):
            raise InputError(f"{text} gives anonymous a value", "Write it alone, or leave it out.")
        prefix = "".join(f"{part}/" for part in (match[2] or "").split("/") if part)
        region = options.get("region")
        return cls(match[1], prefix, options.get("endpoint"), region, "anonymous" in options)

    def __str__(self) -> str:
        return f"s3://{self.bucket}/{self.prefix}".removesuffix("/")
