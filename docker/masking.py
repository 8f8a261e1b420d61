"""The ways in which programs print a secret. Steps and test runs mask them all."""

import html
import json
import shlex
from collections.abc import Iterable
from urllib.parse import quote, quote_plus


def spellings(secrets: Iterable[str]) -> list[bytes]:
    """The longest first. Output is masked line by line, so each line of a secret is one too."""
    forms = {part.strip() for secret in secrets for part in (secret, *secret.splitlines())}
    # Twice, as in JSON inside a string, or a command inside an exception.
    for _ in range(2):
        forms |= {each for form in forms for each in _escaped(form)}
    return sorted((form.encode() for form in forms if form), key=len, reverse=True)


def _escaped(text: str) -> list[str]:
    markup = html.escape(text, quote=False)
    return [
        json.dumps(text)[1:-1],
        json.dumps(text, ensure_ascii=False)[1:-1],
        repr(text)[1:-1],
        repr(text.encode())[2:-1],
        shlex.quote(f" {text}")[2:-1],
        text.replace("'", "'\\''"),
        quote(text),
        quote(text, safe=""),
        quote_plus(text),
        html.escape(text),
        markup,
        markup.replace('"', "&quot;"),
    ]
