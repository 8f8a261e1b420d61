"""Holds the cut-down flash-attn wheel to torch's attention. Run it on a Hopper GPU, beside both.

Each result may be twice as far from float64 as torch's own bfloat16 arithmetic is.
"""

import flash_attn
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

# Sequences, queries, keys, heads, KV heads, causal. One query of many keys takes the split kernel.
CASES = [
    (2, 1024, 1024, 8, 8, False),
    (2, 1024, 1024, 8, 2, True),
    (3, 333, 333, 4, 1, True),
    (1, 77, 1999, 6, 3, False),
    (2, 1, 8192, 8, 2, False),
]


def by_torch(q, k, v, causal):
    with sdpa_kernel(SDPBackend.MATH):
        heads_first = (each.transpose(1, 2) for each in (q, k, v))
        out = scaled_dot_product_attention(*heads_first, is_causal=causal, enable_gqa=True)
    return out.transpose(1, 2)


def with_gradients(attend, tensors, upstream, causal, dtype):
    leaves = [each.to(dtype).detach().requires_grad_() for each in tensors]
    out = attend(*leaves, causal=causal)
    return [each.double() for each in (out, *torch.autograd.grad(out, leaves, upstream.to(dtype)))]


def main():
    assert torch.cuda.get_device_capability() == (9, 0), "this is no Hopper GPU"
    torch.manual_seed(0)
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
    print(torch.cuda.get_device_name(), torch.__version__, flash_attn.__file__)
    for case in CASES:
        sequences, queries, keys, heads, kv_heads, causal = case
        shapes = [(queries, heads), (keys, kv_heads), (keys, kv_heads), (queries, heads)]
        *tensors, upstream = (
            torch.randn(sequences, *shape, 64, device="cuda").bfloat16() for shape in shapes
        )
        exact = with_gradients(by_torch, tensors, upstream, causal, torch.float64)
        errors = []
        for attend in (flash_attn.flash_attn_func, by_torch):
            found = with_gradients(attend, tensors, upstream, causal, torch.bfloat16)
            errors.append(
                [((a - b).norm() / b.norm()).item() for a, b in zip(found, exact, strict=True)]
            )
        for name, ours, theirs in zip(("out", "dq", "dk", "dv"), *errors, strict=True):
            print(f"{case} {name}: relative error {ours:.1e}, and torch's {theirs:.1e}")
            assert ours <= 2 * theirs


if __name__ == "__main__":
    main()
