"""Random arguments for each kernel, laid out as the model lays them out."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ember.kernels import PAGE_SIZE


class Case(NamedTuple):
    """A call of the function `kernel`, in either `ember.kernels` or `ember.reference`."""

    kernel: str
    shape: str
    arguments: tuple[Any, ...]
    traffic: int  # the fewest bytes that it can read and write


class Cases:
    """Makes cases of one element type on one device, the same ones for the same seed."""

    def __init__(self, dtype: torch.dtype, device: torch.device, seed: int = 0) -> None:
        self._dtype = dtype
        self._source = {"device": device, "generator": torch.Generator(device).manual_seed(seed)}

    def rms_norm(self, rows: int, width: int) -> Case:
        x = self._normal(rows, width)
        return Case("rms_norm", f"{rows}x{width}", (x, self._normal(width), 1e-5), 2 * x.nbytes)

    def add_rms_norm(self, rows: int, width: int) -> Case:
        x = self._normal(rows, width)
        arguments = (x, self._normal(rows, width), self._normal(width), 1e-5)
        return Case("add_rms_norm", f"{rows}x{width}", arguments, 4 * x.nbytes)

    def silu_and_mul(self, rows: int, width: int) -> Case:
        x = self._normal(rows, 2 * width).mul_(4)
        return Case("silu_and_mul", f"{rows}x{2 * width}", (x,), x.nbytes * 3 // 2)

    def rotary(self, tokens: int, heads: int, kv_heads: int, size: int) -> Case:
        q, k, _ = self._qkv(tokens, heads, kv_heads, size)
        angles = torch.rand(2048, size // 2, **self._source) * math.tau
        positions = torch.randint(2048, (tokens,), dtype=torch.int32, **self._source)
        arguments = (q, k, positions, torch.cat((angles.cos(), angles.sin()), 1))
        shape = f"{tokens}x({heads}+{kv_heads})x{size}"
        return Case("rotary", shape, arguments, 2 * (q.nbytes + k.nbytes))

    def write_kv(self, tokens: int, kv_heads: int, size: int) -> Case:
        _, k, v = self._qkv(tokens, kv_heads, kv_heads, size)
        pages = tokens // PAGE_SIZE + 2
        caches = (self._normal(pages, PAGE_SIZE, kv_heads, size) for _ in "kv")
        arguments = (k, v, *caches, self._shuffled(pages * PAGE_SIZE)[:tokens])
        return Case("write_kv", f"{tokens}x{kv_heads}x{size}", arguments, 4 * k.nbytes)

    def paged_attention(self, lengths: list[int], heads: int, kv_heads: int, size: int) -> Case:
        """Pages come in random order, and every slot that holds no token holds NaN."""
        q, _, _ = self._qkv(len(lengths), heads, kv_heads, size)
        width = math.ceil(max(lengths) / PAGE_SIZE)
        table = self._shuffled(len(lengths) * width).view(-1, width)
        counts = table.new_tensor(lengths)
        unused = torch.arange(width * PAGE_SIZE, device=q.device) >= counts[:, None]
        caches = [self._normal(table.numel(), PAGE_SIZE, kv_heads, size) for _ in "kv"]
        for cache in caches:
            cache[unused.view(-1, PAGE_SIZE)[table.flatten().argsort()]] = math.nan
        shape = f"{len(lengths)}x{max(lengths)}x({heads}/{kv_heads})x{size}"
        traffic = 2 * (sum(lengths) * kv_heads * size * q.itemsize + q.nbytes)
        return Case("paged_attention", shape, (q.mul_(2), *caches, table, counts), traffic)

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self._dtype, **self._source)

    def _shuffled(self, count: int) -> Tensor:
        return torch.randperm(count, dtype=torch.int32, **self._source)

    def _qkv(self, tokens: int, heads: int, kv_heads: int, size: int) -> tuple[Tensor, ...]:
        parts = (heads, kv_heads, kv_heads)
        return tuple(self._normal(tokens, sum(parts), size).split(parts, 1))
