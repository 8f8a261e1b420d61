"""Entries for the stores' tests, and an S3 server behind a relay."""

import uuid
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

from relay import relaying
from support import write

from kiln.store.protocol import Entry, Record

KEY, OTHER, THIRD = "a" * 64, "b" * 64, "c" * 64
WHEELS = {f"wheels/{name}.whl": f"content of {name}" for name in "xyz"}


def days_ago(days):
    return datetime.now(UTC) - timedelta(days=days)


def make_entry(root, files=WHEELS, **fields):
    folder = write(root / uuid.uuid4().hex, files)
    record = Record(step="alpha", builder="bake", seconds=1, inputs={}, **fields)
    return Entry(record.of(folder), folder)


def contents(entry):
    return {name: (entry.folder / name).read_text() for name in entry.record.files}


def refusal(status, code, **headers):
    return status, headers, f"<Error><Code>{code}</Code></Error>".encode()


@contextmanager
def relayed(s3):
    """A relay, the address of a new store through it, and that store's direct address."""
    url = s3.new_url()
    with relaying(s3.endpoint.removeprefix("http://")) as relay:
        yield relay, url.replace(relay.target, relay.address), url
