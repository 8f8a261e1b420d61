"""Continuous batching: each step gives every running sequence one more token."""

from collections import deque
from collections.abc import Iterator
from typing import Literal, NamedTuple

from ember import checkpoint, kernels
from ember.batch import Batch, Entry
from ember.cache import PagedCache
from ember.errors import EmberError, InputError
from ember.llama import Llama
from ember.sampling import Sampler, Sampling
from ember.tokenizer import TextStream, Tokenizer

# A step starts no further prompt once it holds this many prompt tokens.
PROMPT_TOKENS_PER_STEP = 2048


class Sequence:
    """A prompt, and the answer so far. Another thread may set `cancelled`."""

    def __init__(self, prompt: list[int], limit: int, sampling: Sampling, text: TextStream) -> None:
        self.tokens = list(prompt)
        self.prompt_length = len(prompt)
        self.limit = limit
        self.sampler = Sampler(sampling) if sampling.temperature else None
        self.text = text
        self.pages: list[int] = []
        self.cancelled = False


class Output(NamedTuple):
    """One new token, the text that it completed, and why the sequence ended if it did."""

    sequence: Sequence
    token: int
    text: str
    finish_reason: Literal["stop", "length"] | None


class Engine:
    """A model, its cache and the sequences in progress. One thread adds and steps."""

    def __init__(
        self,
        model: str,
        *,
        device: str = "auto",
        dtype: str = "auto",
        cache_tokens: int = 32768,
        max_batch: int = 64,
    ) -> None:
        self.device = kernels.find_device(device)
        folder = checkpoint.locate(model)
        config = checkpoint.read_json(folder / "config.json", checkpoint.Config)
        if dtype == "auto":
            saved = config.dtype or config.torch_dtype or ""
            dtype = saved if self.device.type == "cuda" and saved in kernels.DTYPES else "float32"
        self.dtype = kernels.DTYPES[dtype]
        self.context = min(config.max_position_embeddings, cache_tokens)
        self.max_batch = max_batch
        self.tokenizer = Tokenizer(folder)
        self.end_tokens = checkpoint.end_tokens(folder)
        self.model = Llama(folder, config, self.context, self.dtype, self.device)
        self.cache = PagedCache(config, cache_tokens, self.dtype, self.device)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []

    def prepare(self, prompt: str | list[int], sampling: Sampling) -> Sequence:
        """Check a request, and return its sequence for `waiting`. Any thread may call this."""
        tokens = self.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        if not tokens:
            raise InputError("the prompt is empty; give at least one token")
        vocabulary = self.model.config.vocab_size
        if stray := [token for token in tokens if not 0 <= token < vocabulary]:
            raise InputError(f"token {stray[0]} is unknown; use tokens from 0 to {vocabulary - 1}")
        answer = sampling.max_tokens or max(1, self.context - len(tokens))
        if len(tokens) + answer > self.context:
            raise InputError(
                f"the prompt has {len(tokens)} tokens and the answer needs room for {answer}, but "
                f"the context holds {self.context}; shorten the prompt or lower max_tokens"
            )
        text = TextStream(self.tokenizer, tokens, sampling.stop)
        return Sequence(tokens, len(tokens) + answer, sampling, text)

    def run(self, sequences: list[Sequence]) -> Iterator[Output]:
        """Queue sequences, and step until none is left."""
        self.waiting.extend(sequences)
        while self.waiting or self.running:
            yield from self.step()

    def step(self) -> list[Output]:
        """Run the model once, on the running sequences and on the waiting ones that fit."""
        for sequence in [s for s in (*self.running, *self.waiting) if s.cancelled]:
            self.remove(sequence)
        self._make_room()
        decoding = len(self.running)
        self._admit()
        if not self.running:
            return []
        entries = [Entry(sequence.tokens, sequence.pages) for sequence in self.running]
        batch = Batch(entries[:decoding], entries[decoding:], self.device)
        logits = self.model.forward(batch, self.cache)
        peaks, likeliest = logits.max(1)
        if not peaks.isfinite().all():
            raise EmberError(
                f"the model's logits are not finite in {self.dtype}\n"
                "  Check its weights, or try --dtype float32."
            )
        return [
            self._advance(sequence, sequence.sampler.draw(row) if sequence.sampler else token)
            for sequence, row, token in zip(
                self.running.copy(), logits, likeliest.tolist(), strict=True
            )
        ]

    def remove(self, sequence: Sequence) -> None:
        """Forget a running or waiting sequence, and free its pages."""
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self.cache.release(sequence.pages)

    def _make_room(self) -> None:
        """Give each running sequence a slot. If pages run out, the youngest starts over later."""
        while not all(self.cache.grow(s.pages, len(s.tokens)) for s in self.running):
            youngest = self.running[-1]
            self.remove(youngest)
            self.waiting.appendleft(youngest)

    def _admit(self) -> None:
        budget = PROMPT_TOKENS_PER_STEP
        while self.waiting and budget > 0 and len(self.running) < self.max_batch:
            first = self.waiting[0]
            if not self.cache.grow(first.pages, len(first.tokens)):
                return
            self.running.append(self.waiting.popleft())
            budget -= len(first.tokens)

    def _advance(self, sequence: Sequence, token: int) -> Output:
        sequence.tokens.append(token)
        ended, full = token in self.end_tokens, len(sequence.tokens) == sequence.limit
        text = sequence.text.push([] if ended else [token], last=ended or full)
        stopped = ended or sequence.text.stopped
        if not (stopped or full):
            return Output(sequence, token, text, None)
        self.remove(sequence)
        return Output(sequence, token, text, "stop" if stopped else "length")
