"""The paged KV cache: fixed-size pages that sequences take as they grow."""

import math

import torch

from ember.checkpoint import Config
from ember.errors import InputError
from ember.kernels import PAGE_SIZE


class PagedCache:
    """Keys and values for every layer, and the list of pages that nobody holds."""

    def __init__(
        self, config: Config, tokens: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        pages = math.ceil(tokens / PAGE_SIZE)
        shape = (config.num_hidden_layers, 2, pages, PAGE_SIZE, config.kv_heads, config.head_size)
        try:
            self.storage = torch.empty(shape, dtype=dtype, device=device)
        except RuntimeError as error:
            size = math.prod(shape) * dtype.itemsize / 2**30
            raise InputError(
                f"a KV cache of {tokens} tokens takes {size:.1f} GiB, more than {device} has free\n"
                "  Lower --cache-tokens."
            ) from error
        self.layers = [(keys, values) for keys, values in self.storage]
        # A stack: memory that was touched is used again before any that was not.
        self.free = list(reversed(range(pages)))

    def grow(self, pages: list[int], tokens: int) -> bool:
        """Extend a sequence's pages to hold so many tokens. If too few are free, take none."""
        missing = math.ceil(tokens / PAGE_SIZE) - len(pages)
        if missing > len(self.free):
            return False
        pages.extend(self.free.pop() for _ in range(missing))
        return True

    def release(self, pages: list[int]) -> None:
        """Take back all of a sequence's pages."""
        self.free.extend(pages)
        pages.clear()
