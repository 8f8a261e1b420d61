"""The part of OpenAI's API that ember speaks. A field that it cannot honour is refused."""

import time
import uuid
from collections.abc import Sequence
from typing import Annotated, Literal

from msgspec import Meta, Struct

from ember.engine import Output
from ember.errors import InputError
from ember.sampling import Sampling
from ember.tokenizer import Tokenizer

MAX_PROMPTS = 256
Json = dict[str, object]
Zero = Annotated[float, Meta(ge=0, le=0)]


class StreamOptions(Struct, forbid_unknown_fields=True):
    include_usage: bool = False


class Generation(Struct, kw_only=True, forbid_unknown_fields=True):
    """What both kinds of request share. Null means the default."""

    model: str
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    user: str | None = None
    # Clients send these unasked, so their neutral values pass.
    n: Annotated[int, Meta(ge=1, le=1)] | None = None
    frequency_penalty: Zero | None = None
    presence_penalty: Zero | None = None

    def sampling(self) -> Sampling:
        return Sampling(
            max_tokens=self.default_max_tokens() if self.max_tokens is None else self.max_tokens,
            temperature=1.0 if self.temperature is None else self.temperature,
            top_p=1.0 if self.top_p is None else self.top_p,
            seed=self.seed,
            stop=(self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ()),
        )

    def default_max_tokens(self) -> int | None:
        raise NotImplementedError

    def prompts(self, tokenizer: Tokenizer) -> Sequence[str | list[int]]:
        raise NotImplementedError

    def envelope(self) -> Json:
        """Return the fields that the response, or every chunk of it, starts with."""
        raise NotImplementedError

    def content(self, text: str, *, first: bool) -> Json:
        """Return the fields of a choice that carry its text."""
        raise NotImplementedError

    def choice(self, index: int, outputs: list[Output], *, first: bool = True) -> Json:
        return {
            "index": index,
            **self.content("".join(output.text for output in outputs), first=first),
            "token_ids": [output.token for output in outputs],
            "logprobs": None,
            "finish_reason": outputs[-1].finish_reason,
        }

    def _envelope(self, prefix: str, kind: str) -> Json:
        name = f"{prefix}-{uuid.uuid4().hex}"
        return {"id": name, "object": kind, "created": int(time.time()), "model": self.model}


class Completion(Generation, kw_only=True):
    """POST /v1/completions."""

    prompt: str | list[int | str | list[int]]

    def default_max_tokens(self) -> int:
        return 16

    def prompts(self, tokenizer: Tokenizer) -> Sequence[str | list[int]]:
        if isinstance(self.prompt, str):
            return [self.prompt]
        tokens = [item for item in self.prompt if isinstance(item, int)]
        prompts = [item for item in self.prompt if not isinstance(item, int)]
        if (tokens and prompts) or len(prompts) > MAX_PROMPTS:
            raise InputError(f"prompt must be text, tokens, or a list of up to {MAX_PROMPTS} such")
        return prompts or [tokens]

    def envelope(self) -> Json:
        return self._envelope("cmpl", "text_completion")

    def content(self, text: str, *, first: bool) -> Json:
        return {"text": text}


class TextPart(Struct):
    type: Literal["text"]
    text: str


class Message(Struct):
    """Other fields pass unread, since clients send back whole the messages that they were given."""

    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]

    def for_template(self) -> dict[str, str]:
        parts = self.content
        return {
            "role": "system" if self.role == "developer" else self.role,
            "content": parts if isinstance(parts, str) else "\n".join(p.text for p in parts),
        }


class Chat(Generation, kw_only=True):
    """POST /v1/chat/completions."""

    messages: Annotated[list[Message], Meta(min_length=1)]
    max_completion_tokens: int | None = None

    def default_max_tokens(self) -> int | None:
        return self.max_completion_tokens

    def prompts(self, tokenizer: Tokenizer) -> Sequence[str | list[int]]:
        return [tokenizer.encode_chat([message.for_template() for message in self.messages])]

    def envelope(self) -> Json:
        return self._envelope(
            "chatcmpl", "chat.completion.chunk" if self.stream else "chat.completion"
        )

    def content(self, text: str, *, first: bool) -> Json:
        message = {"role": "assistant", "content": text} if first else {"content": text}
        return {"delta" if self.stream else "message": message}
