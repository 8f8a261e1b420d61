"""Text to tokens and back, and chat templates."""

import json
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import msgspec
import tokenizers
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ember.checkpoint import read_json
from ember.errors import InputError


class _Token(msgspec.Struct):
    content: str


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


class _Settings(msgspec.Struct):
    chat_template: str | list[_NamedTemplate] | None = None
    bos_token: str | _Token | None = None
    eos_token: str | _Token | None = None


class Tokenizer:
    """A model's tokenizer.json, with its chat template if it has one."""

    def __init__(self, folder: Path) -> None:
        path = folder / "tokenizer.json"
        try:
            self._tokenizer = _load(path)
        except Exception as error:  # The library has no narrower type.
            raise InputError(
                f"cannot read {path}: {error}\n  Save the model's fast tokenizer in its folder."
            ) from error
        self._template = _chat_template(folder)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        # Only the batch call lets other threads run meanwhile.
        [encoding] = self._tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def encode_chat(self, messages: list[dict[str, str]]) -> list[int]:
        """Return the tokens of a conversation, up to where the assistant answers."""
        if self._template is None:
            raise InputError("this model has no chat template; give it a plain prompt")
        try:
            text = self._template.render(messages=messages, add_generation_prompt=True)
        except jinja2.TemplateError as error:
            raise InputError(f"the model's chat template refuses the messages: {error}") from error
        return self.encode(text, add_special_tokens=False)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))


class TextStream:
    """Turns generated tokens into text that is safe to send: whole characters, no stop string."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], stop: Sequence[str]) -> None:
        self.stopped = False
        self._decode = tokenizer.decode
        self._stop = stop
        # A token's text can depend on the one before, so new tokens are decoded after old ones.
        self._old = list(prompt)
        self._new: list[int] = []
        self._held = ""

    def push(self, tokens: Sequence[int], *, last: bool) -> str:
        """Take more tokens, and return the text that is now certain."""
        self._new += tokens
        fresh = self._decode(self._old + self._new)[len(self._decode(self._old)) :]
        if fresh and (last or not fresh.endswith("\N{REPLACEMENT CHARACTER}")):
            self._held += fresh
            self._old, self._new = self._new, []
        if found := [at for stop in self._stop if (at := self._held.find(stop)) >= 0]:
            self.stopped = True
            return self._held[: min(found)]
        keep = 0 if last else max(map(len, self._stop), default=1) - 1
        cut = max(0, len(self._held) - keep)
        text, self._held = self._held[:cut], self._held[cut:]
        return text


def _load(path: Path) -> Any:
    """Load a tokenizer that neither cuts nor pads, with tokenizers 0.x or 1.x."""
    settings = json.loads(path.read_bytes()) | {"truncation": None, "padding": None}
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(settings))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def _chat_template(folder: Path) -> jinja2.Template | None:
    path, own_file = folder / "tokenizer_config.json", folder / "chat_template.jinja"
    settings = read_json(path, _Settings) if path.exists() else _Settings()
    source = own_file.read_text("utf-8") if own_file.exists() else settings.chat_template
    if isinstance(source, list):
        source = next((named.template for named in source if named.name == "default"), None)
    if source is None:
        return None

    # A template comes with the model and is not trusted. These are the names that it may expect.
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **how: json.dumps(
        value, **{"ensure_ascii": False, **how}
    )
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
    for name, token in (("bos_token", settings.bos_token), ("eos_token", settings.eos_token)):
        environment.globals[name] = token.content if isinstance(token, _Token) else token or ""
    try:
        return environment.from_string(source)
    except jinja2.TemplateError as error:
        raise InputError(
            f"{folder}: the chat template is broken: {error}\n  Correct it, or remove it."
        ) from error


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)
