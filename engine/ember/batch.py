"""One step's input: the new tokens of many sequences, laid end to end."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ember.kernels import PAGE_SIZE


class Entry(NamedTuple):
    """A sequence's tokens so far, and the pages that hold them."""

    tokens: list[int]
    pages: list[int]


class Batch:
    """First the last token of each decoding sequence, then every token of each starting one."""

    def __init__(
        self, decoding: Sequence[Entry], starting: Sequence[Entry], device: torch.device
    ) -> None:
        def indices(values: Sequence[object]) -> Tensor:
            return torch.tensor(values, dtype=torch.int32, device=device)

        new = [(entry, len(entry.tokens) - 1) for entry in decoding]
        new += [(entry, at) for entry in starting for at in range(len(entry.tokens))]
        self.tokens = indices([entry.tokens[at] for entry, at in new])
        self.positions = indices([at for _, at in new])
        self.slots = indices(
            [entry.pages[at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE for entry, at in new]
        )

        self.decoding = len(decoding)
        width = max((len(entry.pages) for entry in decoding), default=0)
        self.page_table = indices([pages + [0] * (width - len(pages)) for _, pages in decoding])
        self.lengths = indices([len(entry.tokens) for entry in decoding])

        edges = list(itertools.accumulate((len(e.tokens) for e in starting), initial=len(decoding)))
        self.prompts = [slice(start, end) for start, end in itertools.pairwise(edges)]
        self.last_tokens = indices([*range(len(decoding)), *(end - 1 for end in edges[1:])])
