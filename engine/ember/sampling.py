"""Chooses the next token."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ember.errors import InputError


@dataclass(frozen=True)
class Sampling:
    """How one answer is drawn. Without `max_tokens` it may fill the context."""

    max_tokens: int | None = None
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int | None = None
    stop: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.max_tokens is not None and self.max_tokens < 1:
            raise InputError(f"max_tokens is {self.max_tokens}; it must be at least 1")
        if not 0 <= self.temperature <= 2:
            raise InputError(f"temperature is {self.temperature}; it must be from 0 to 2")
        if not 0 <= self.top_p <= 1:
            raise InputError(f"top_p is {self.top_p}; it must be from 0 to 1")
        if len(self.stop) > 16 or "" in self.stop:
            raise InputError("stop must hold at most 16 strings, none of them empty")


class Sampler:
    """One sequence's own random numbers, so that its neighbours in a batch cannot change them."""

    def __init__(self, sampling: Sampling) -> None:
        self._sampling = sampling
        self._generator = torch.Generator()
        if sampling.seed is None:
            self._generator.seed()
        else:
            self._generator.manual_seed(sampling.seed % 2**64)

    def draw(self, logits: Tensor) -> int:
        """Draw from the likeliest tokens that make up `top_p`. The temperature must not be 0."""
        scores = (logits.double() - logits.max()) / self._sampling.temperature
        chances, tokens = scores.softmax(0).sort(descending=True)
        running = chances.cumsum(0)
        kept = int(torch.searchsorted(running, self._sampling.top_p * running[-1]))
        point = float(torch.rand((), dtype=torch.float64, generator=self._generator))
        return int(tokens[torch.searchsorted(running, point * running[kept])])
