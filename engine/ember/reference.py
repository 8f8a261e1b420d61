"""Each kernel in plain torch, under the same name and arguments. The engine never calls these."""

import torch
from torch import Tensor
from torch.nn import functional


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return functional.rms_norm(x, weight.shape, weight, eps)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
    return rms_norm(residual.add_(x), weight, eps)


def silu_and_mul(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return functional.silu(gate) * up


def rotary(q: Tensor, k: Tensor, positions: Tensor, cos_sin: Tensor) -> None:
    cos, sin = cos_sin[positions, None].to(q.dtype).chunk(2, -1)
    for x in (q, k):
        first, second = x.chunk(2, -1)
        x.copy_(torch.cat((first * cos - second * sin, second * cos + first * sin), -1))


def write_kv(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
    k_cache.flatten(0, 1)[slots] = k
    v_cache.flatten(0, 1)[slots] = v


def paged_attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, page_table: Tensor, lengths: Tensor
) -> Tensor:
    rows = []
    for query, pages, length in zip(q, page_table, lengths.tolist(), strict=True):
        k, v = (cache[pages].flatten(0, 1)[:length] for cache in (k_cache, v_cache))
        groups = query.unflatten(0, (k.shape[1], -1))
        scores = torch.einsum("hgd,thd->hgt", groups, k) / q.shape[-1] ** 0.5
        rows.append(torch.einsum("hgt,thd->hgd", scores.softmax(-1), v).flatten(0, 1))
    return torch.stack(rows)
