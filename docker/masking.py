"""What a login in an address is, and how secrets are kept out of output.

Containers import this file, and kiln loads it as kiln.masking, so it needs only Python's library.
"""

import base64
import html
import json
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import quote, quote_plus, unquote

# The login ends at the last @ before the path. Only a password that is no port may hold a slash.
_IN_URL = re.compile(
    r"(?P<ssh>(?i:ssh(?:\+git)?))?://(?P<login>[^\s/:\"<>]*(?::[^\s/]*)?"
    r"|[^\s/:\"<>@\[]*:(?!\d*/|[${])[^\s@]{0,256})@(?!sha256:)"
)
# As in USER:PASSWORD@HOST:PORT. git@HOST:PATH has no password, and NAME:TAG@sha256: is an image.
_WITHOUT_SCHEME = re.compile(
    r"(?<![^\s=,'\"])(?P<login>[\w.%+-]+:[^\s/]{1,256})@(?!sha256:)[\w.-]+:\S"
)
# anaconda.org's form.
_IN_PATH = re.compile(r"/t/(\w\w-[0-9a-f-]{36})(?=/)")
_QUERY = re.compile(r"\?[^\s\"'<>#]+")
_PARAMETER = re.compile(r"(?<=[?&;])([^=&;?]+)=([^&;]*[^&;).,:])")
_SECRET_NAME = re.compile(
    r"(?i)(.*[-_.])?(sig|key|auth|pass|pwd|jwt|pat|sas|hmac)"
    r"|.*(token|secret|passw(or)?d|signature|credentials?|authorization|(api|access|auth)[-_]?key)"
    r"([-_]?id)?"
)
# What stands for a secret: a shell's variable, a template's field, or the mask.
_PLACEHOLDER = re.compile(r"\$\w+|\$[{(].*|\{.*\}|%s|\*\*\*")
# What a person would be called. A token is longer, or has digits.
_NAME = re.compile(r"[A-Za-z_.-]{0,15}|.+@.+\..+")
# What services ask for as the password when the token is the user.
_NO_PASSWORD = re.compile(r"(?i)|x|x-oauth-basic|nopass|api_token")


class Login(NamedTuple):
    # What to take out of the text, and what to show there instead.
    start: int
    end: int
    hidden: str
    # The values in it that must never be shown.
    secrets: tuple[str, ...]
    # USER or USER:PASSWORD, if it stands before a host.
    userinfo: str = ""


def find_logins(text: str, *, literal: bool = False) -> list[Login]:
    """The logins of all addresses in a text. Unless it is `literal`, $TOKEN is a variable."""
    found: list[Login] = []
    for login in sorted(_candidates(text)):
        is_placeholder = not literal and _PLACEHOLDER.fullmatch(login.secrets[0])
        if not is_placeholder and login.start >= (found[-1].end if found else 0):
            found.append(login)
    return found


def _candidates(text: str) -> Iterator[Login]:
    for pattern in (_IN_URL, _WITHOUT_SCHEME) if "@" in text else ():
        for match in pattern.finditer(text):
            yield from _before_host(match)
    for match in _IN_PATH.finditer(text):
        yield Login(*match.span(), "/t/***", (match[1],))
    for query in _QUERY.finditer(text):
        for match in _PARAMETER.finditer(text, *query.span()):
            # An object store's `key` is a file's name.
            is_file = match[1].lower() == "key" and "." in match[2]
            if _SECRET_NAME.fullmatch(unquote(match[1])) and not is_file:
                yield Login(*match.span(), f"{match[1]}=***", (match[2],))


def _before_host(match: "re.Match[str]") -> Iterator[Login]:
    userinfo, (start, end) = match["login"], match.span("login")
    user, _, password = userinfo.partition(":")
    secrets: tuple[str, ...]
    if match.groupdict().get("ssh"):
        # ssh needs its user, and logs in with a key.
        if password:
            yield Login(start + len(user), end, ":***", (password,), userinfo)
        return
    is_name = bool(_NAME.fullmatch(unquote(user)))
    if not _NO_PASSWORD.fullmatch(password):
        secrets = (password,) if is_name or len(user) < 16 else (password, user)
    else:
        # With what follows it, so that the same word elsewhere is not taken for a leak.
        secrets = (f"{userinfo}@",) if is_name else (user,)
    if userinfo:
        yield Login(start, end + 1, "***@", secrets, userinfo)


def hide_login(text: str) -> str:
    """For a message: *** stands for each login."""
    pieces, position = [], 0
    for login in find_logins(text):
        pieces += [text[position : login.start], login.hidden]
        position = login.end
    return "".join([*pieces, text[position:]])


def without_login(text: str, *, literal: bool = False) -> str:
    """For what is stored or passed on: each address stays valid."""
    for login in reversed(find_logins(text, literal=literal)):
        before, after = text[: login.start], text[login.end :]
        # A parameter takes one separator with it.
        if "=" in login.hidden:
            before, after = (before, after[1:]) if after[:1] in ("&", ";") else (before[:-1], after)
        text = before + after
    return text


def without_logins(value: Any) -> Any:
    """`without_login` for each text in a JSON value."""
    if isinstance(value, dict):
        return {without_logins(key): without_logins(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(without_logins, value))
    return without_login(value) if isinstance(value, str) else value


def with_scheme(variable: str, value: str) -> str:
    """A proxy's address may be written without its scheme."""
    is_bare = variable.lower().endswith("_proxy") and "@" in value and "://" not in value
    return f"http://{value}" if is_bare else value


def secrets_of(variables: Mapping[str, str]) -> dict[str, str]:
    """The secrets in the addresses of some variables, each with its variable's name.

    They are listed as written, decoded, and as an Authorization header holds them.
    """
    found: dict[str, str] = {}
    for name, value in variables.items():
        for login in find_logins(with_scheme(name, value), literal=True):
            forms = [*login.secrets, *map(unquote, login.secrets)]
            if login.userinfo:
                pair = ":".join(map(unquote, login.userinfo.partition(":")[::2]))
                forms.append(base64.b64encode(pair.encode(errors="replace")).decode())
            found |= dict.fromkeys(forms, name)
    return found


class Mask:
    """Replaces these secrets, and the login of any address, in whole lines of output."""

    def __init__(self, secrets: Iterable[str], shortest: int = 1) -> None:
        # A secret may itself be an address, of which a program shows only the password.
        values = [each for value in secrets for each in (value, *secrets_of({"": value}))]
        self._forms = [form for form in spellings(values) if len(form) >= shortest]

    def __call__(self, output: bytes) -> bytes:
        return hide_login(self.known(output).decode("latin-1")).encode("latin-1")

    def known(self, content: bytes) -> bytes:
        """Only the given secrets, for a file that need not be text."""
        for form in self._forms:
            content = content.replace(form, b"***")
        return content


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
