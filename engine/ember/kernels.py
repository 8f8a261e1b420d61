"""The kernels, on torch tensors. Nothing reaches C before its layout has been checked.

A tensor that a kernel reads by rows may be a slice of a wider one: its first dimension may have any
stride that keeps the rows apart. Indices are int32. GPU kernels run on torch's current stream.
"""

import functools
import math

import torch
from torch import Tensor

from ember import library
from ember.errors import InputError

PAGE_SIZE = 16
MAX_HEAD_DIM = 256
DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_DTYPE_CODES = {dtype: code for code, dtype in enumerate(DTYPES.values())}


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Return `x / sqrt(mean(x²) + eps) * weight`, over the last dimension."""
    return _rms_norm(x, None, weight, eps)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Add `x` to `residual` in place, and return the RMSNorm of the sum."""
    _check("residual", residual, x, tuple(x.shape))
    return _rms_norm(x, residual, weight, eps)


def _rms_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    rows = _as_rows(x)
    _check("weight", weight, x, (x.shape[-1],))
    out = x.new_empty(x.shape)
    _launch("rms_norm", (out, rows, residual, weight), *rows.shape, rows.stride(0), eps)
    return out


def silu_and_mul(x: Tensor) -> Tensor:
    """Return `silu(gate) * up`, where gate and up are the halves of the last dimension."""
    rows = _as_rows(x)
    width, odd = divmod(x.shape[-1], 2)
    if odd:
        raise InputError(f"x has shape {tuple(x.shape)}; its last dimension must be even")
    out = x.new_empty((*x.shape[:-1], width))
    _launch("silu_and_mul", (out, rows), rows.shape[0], width, rows.stride(0))
    return out


def rotary(q: Tensor, k: Tensor, positions: Tensor, cos_sin: Tensor) -> None:
    """Rotate `q` and `k`, each [tokens, heads, head_dim], in place.

    Row p of `cos_sin`, in float32, holds the cosines of position p and then its sines.
    """
    _check("q", q, q, ("tokens", "heads", "head_dim"), strided=True)
    tokens, q_heads, head_dim = q.shape
    _check("k", k, q, (tokens, "kv_heads", head_dim), strided=True)
    _check("positions", positions, q, (tokens,), dtype=torch.int32)
    _check("cos_sin", cos_sin, q, ("positions", head_dim), dtype=torch.float32)
    if head_dim % 2:
        raise InputError(f"head_dim is {head_dim}; it must be even")
    sizes = (tokens, q_heads, k.shape[1], head_dim, q.stride(0), k.stride(0), cos_sin.shape[0])
    _launch("rotary", (q, k, positions, cos_sin), *sizes)


def write_kv(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
    """Store each token's key and value at its slot, which is `page * PAGE_SIZE + offset`."""
    _check("k", k, k, ("tokens", "kv_heads", "head_dim"), strided=True)
    tokens, kv_heads, head_dim = k.shape
    _check("v", v, k, tuple(k.shape), strided=True)
    _check("k_cache", k_cache, k, ("pages", PAGE_SIZE, kv_heads, head_dim))
    _check("v_cache", v_cache, k, tuple(k_cache.shape))
    _check("slots", slots, k, (tokens,), dtype=torch.int32)
    if tokens:
        sizes = (tokens, kv_heads * head_dim, k.stride(0), v.stride(0), len(k_cache) * PAGE_SIZE)
        _launch("write_kv", (k_cache, v_cache, k, v, slots), *sizes)


def paged_attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, page_table: Tensor, lengths: Tensor
) -> Tensor:
    """Attend from one token of each sequence to the first `lengths[s]` tokens on its pages."""
    _check("q", q, q, ("sequences", "heads", "head_dim"), strided=True)
    sequences, q_heads, head_dim = q.shape
    _check("k_cache", k_cache, q, ("pages", PAGE_SIZE, "kv_heads", head_dim))
    _check("v_cache", v_cache, q, tuple(k_cache.shape))
    _check("page_table", page_table, q, (sequences, "pages"), dtype=torch.int32)
    _check("lengths", lengths, q, (sequences,), dtype=torch.int32)
    pages, _, kv_heads, _ = k_cache.shape
    if not kv_heads or q_heads % kv_heads:
        raise InputError(f"{q_heads} query heads cannot share {kv_heads} KV heads evenly")
    if head_dim % 8 or not 0 < head_dim <= MAX_HEAD_DIM:
        raise InputError(f"head_dim is {head_dim}; it must be a multiple of 8 up to {MAX_HEAD_DIM}")
    row_bytes = q.stride(0) * q.element_size()
    if (q.data_ptr() | row_bytes | k_cache.data_ptr() | v_cache.data_ptr()) % 16:
        raise InputError("q's rows and the caches must start on 16-byte boundaries; clone them")

    out = q.new_empty(q.shape)
    width = page_table.shape[1]
    blocks = sequences * kv_heads * math.ceil(q_heads / kv_heads / 4)  # of four query heads each
    splits = _splits(q.device, blocks, width)
    scratch = None
    if splits > 1:
        scratch = q.new_empty((sequences, q_heads, splits, head_dim + 2), dtype=torch.float32)
    tensors = (out, q, k_cache, v_cache, page_table, lengths, scratch)
    sizes = (sequences, q_heads, kv_heads, head_dim, q.stride(0), width, pages, splits)
    _launch("paged_attention", tensors, *sizes, head_dim**-0.5)
    return out


def _splits(device: torch.device, blocks: int, table_width: int) -> int:
    """Cut sequences into enough parts to fill a GPU once, each of 8 to 128 pages."""
    if device.type != "cuda" or not blocks:
        return 1
    resident = 4 * int(torch.cuda.get_device_properties(device).multi_processor_count)
    return max(1, min(resident // blocks, table_width // 8), math.ceil(table_width / 128))


def find_device(name: str) -> torch.device:
    """Resolve `auto`, `cpu`, `cuda` or `cuda:N` to a device whose kernels are loaded."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    chosen = {"auto": gpus[0] if gpus else "cpu", "cuda": "cuda:0"}.get(name, name)
    if chosen not in ("cpu", *gpus):
        raise InputError(
            f"torch {torch.__version__} has no device {name}, only {', '.join(['cpu', *gpus])}\n"
            "  Choose one of those. A GPU needs its driver, and a torch that was built for it."
        )
    device = torch.device(chosen)
    library_for(device)
    return device


def architecture(device: torch.device) -> str:
    """Name a device's instruction set as the libraries do: x86-64-v3, sm_90, gfx942."""
    if device.type == "cpu":
        return library.load("cpu").text("cpu_target")
    gpu = torch.cuda.get_device_properties(device)
    return str(gpu.gcnArchName) if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"


@functools.cache
def library_for(device: torch.device) -> library.Library:
    """Return the library that runs on a device, or say why none does."""
    if device.type == "cpu":
        return library.load("cpu")
    if device.type != "cuda":
        raise InputError(f"ember has no kernels for device {device}; use cpu or cuda")
    found = library.load("rocm" if torch.version.hip else "cuda")
    found.require(architecture(device))
    return found


def _as_rows(x: Tensor) -> Tensor:
    """View a tensor as a matrix, keeping its last dimension."""
    if not x.dim():
        raise InputError("x is a scalar; it must have at least one dimension")
    try:
        rows = x if x.dim() == 2 else x.view(math.prod(x.shape[:-1]), x.shape[-1])
    except RuntimeError:
        raise InputError(f"x has strides {x.stride()}; call .contiguous() on it") from None
    _check("x", rows, x, ("rows", "width"), strided=True)
    return rows


def _check(
    name: str,
    tensor: Tensor,
    like: Tensor,
    shape: tuple[int | str, ...],
    *,
    dtype: torch.dtype | None = None,
    strided: bool = False,
) -> None:
    """Require `like`'s device, its dtype unless one is given, and a shape (a word is any size)."""
    if tensor.device != like.device:
        raise InputError(f"{name} is on {tensor.device}; it must be on {like.device}")
    if tensor.dtype != (dtype or like.dtype):
        raise InputError(f"{name} is {tensor.dtype}; it must be {dtype or like.dtype}")
    if dtype is None and tensor.dtype not in _DTYPE_CODES:
        raise InputError(f"{name} is {tensor.dtype}; it must be one of {', '.join(DTYPES)}")
    if tensor.dim() != len(shape) or any(
        size != wanted and not isinstance(wanted, str)
        for size, wanted in zip(tensor.shape, shape, strict=True)
    ):
        raise InputError(f"{name} has shape {tuple(tensor.shape)}; it must be {shape}")
    if not tensor.is_contiguous() and not (strided and _has_dense_rows(tensor)):
        raise InputError(f"{name} has strides {tensor.stride()}; call .contiguous() on it")


def _has_dense_rows(tensor: Tensor) -> bool:
    row = 1
    for size, stride in zip(tensor.shape[:0:-1], tensor.stride()[:0:-1], strict=True):
        if size > 1 and stride != row:
            return False
        row *= size
    return bool(tensor.stride(0) >= row)


def _launch(kernel: str, tensors: tuple[Tensor, *tuple[Tensor | None, ...]], *sizes: float) -> None:
    """Run a kernel, unless its first tensor, which it writes, is empty."""
    out = tensors[0]
    found = library_for(out.device)
    if not out.numel():
        return
    if any(tensor is not None and not tensor.numel() for tensor in tensors):
        raise InputError(f"{kernel} was given an empty tensor; it needs data in every argument")
    stream = torch.cuda.current_stream(out.device).cuda_stream if out.is_cuda else None
    context = library.Context(_DTYPE_CODES[out.dtype], out.device.index or 0, stream)
    pointers = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
    found.launch(kernel, context, *pointers, *sizes)
