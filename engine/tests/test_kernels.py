import math
import random

import pytest
import torch

from ember import kernels, reference
from ember.cases import Case, Cases
from ember.errors import InputError, KernelError
from ember.selftest import TOLERANCES, distance, error_of

CPU = torch.device("cpu")


@pytest.mark.parametrize("seed", range(8))
def test_random_shapes_match_the_reference(device, dtype, seed):
    pick, make = random.Random(seed).randint, Cases(dtype, device, seed)
    rows, width = pick(1, 40), pick(1, 300) * (8 if seed % 2 else 1)
    kv_heads, size = pick(1, 4), 8 * pick(1, 32)
    heads = kv_heads * pick(1, 9)
    lengths = [pick(1, 600) for _ in range(pick(1, 4))]
    for case in (
        make.rms_norm(rows, width),
        make.add_rms_norm(rows, width),
        make.silu_and_mul(rows, width),
        make.rotary(rows, heads, kv_heads, 2 * pick(1, 64)),
        make.write_kv(rows, kv_heads, pick(1, 128)),
        make.paged_attention(lengths, heads, kv_heads, size),
    ):
        assert error_of(case) <= TOLERANCES[dtype], case[:2]


@pytest.mark.parametrize("offset", [0, 1, 8])
def test_rows_may_be_slices_at_any_alignment(device, dtype, offset):
    wide, weight, _ = Cases(dtype, device).rms_norm(6, 96).arguments
    x = wide.view(2, 3, 96)[..., offset : offset + 64]
    assert error_of(Case("rms_norm", "", (x, weight[:64], 1e-6), 0)) <= TOLERANCES[dtype]
    assert error_of(Case("silu_and_mul", "", (x,), 0)) <= TOLERANCES[dtype]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_value_is_added_and_rounded_as_torch_does(device, dtype):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).view(-1, 64)
    shuffled = x.flatten()[torch.randperm(2**16, generator=torch.Generator().manual_seed(0))]
    for other in (torch.zeros_like(x), x * 0.37, shuffled.view_as(x)):
        residual = other.to(device, copy=True)
        kernels.add_rms_norm(x.to(device), residual, residual.new_ones(64), 1e-6)
        torch.testing.assert_close(residual.cpu(), x + other, rtol=0, atol=0, equal_nan=True)


def test_silu_holds_from_tiny_to_huge_gates(device):
    gate = torch.cat((torch.linspace(-120, 120, 4001), torch.tensor([-1e30, 1e30, math.nan])))
    x = torch.cat((gate, torch.ones_like(gate)))
    wanted = reference.silu_and_mul(x.double()).float()
    got = kernels.silu_and_mul(x.to(device)).cpu()
    torch.testing.assert_close(got, wanted, rtol=2e-5, atol=1e-30, equal_nan=True)


def test_attention_survives_scores_that_would_overflow_exp(device):
    case = Cases(torch.float32, device).paged_attention([400, 33], 4, 2, 64)
    case.arguments[0].mul_(100)
    assert error_of(case) < 1e-3


def test_no_rows_give_no_rows(device):
    x = torch.ones(0, 8, device=device)
    assert kernels.rms_norm(x, x.new_ones(8), 1e-6).shape == (0, 8)
    assert kernels.silu_and_mul(x).shape == (0, 4)


def test_the_measure_of_error_sees_one_wrong_element():
    wanted = torch.ones(1000)
    for wrong, least in ((1.1, 0.04), (math.nan, 1e9), (math.inf, 1e9)):
        got = wanted.clone()
        got[7] = wrong
        assert distance(got, wanted) > least


def small_case(kernel, device=CPU):
    shapes = {
        "rotary": (3, 4, 2, 16),
        "write_kv": (3, 2, 16),
        "paged_attention": ([5, 20], 4, 2, 16),
    }
    return getattr(Cases(torch.float32, device), kernel)(*shapes.get(kernel, (4, 16)))


SPOILERS = {
    "dtype": lambda x: x.double(),
    "device": lambda x: x.to("meta"),
    "strides": lambda x: torch.stack((x, x), -1)[..., 0],
    "rank": lambda x: x[..., None],
}


@pytest.mark.parametrize("spoil", SPOILERS.values(), ids=SPOILERS)
@pytest.mark.parametrize(
    "kernel", ["rms_norm", "add_rms_norm", "silu_and_mul", "rotary", "write_kv", "paged_attention"]
)
def test_every_tensor_argument_is_checked(kernel, spoil):
    arguments = small_case(kernel).arguments
    for at, argument in enumerate(arguments):
        if isinstance(argument, torch.Tensor):
            with pytest.raises(InputError):
                getattr(kernels, kernel)(*arguments[:at], spoil(argument), *arguments[at + 1 :])


@pytest.mark.parametrize(
    ("kernel", "at", "spoil", "message"),
    [
        ("rms_norm", 1, lambda x: x[:8], r"weight has shape \(8,\); it must be \(16,\)"),
        ("rms_norm", 0, lambda x: x[0, 0], "scalar"),
        ("add_rms_norm", 1, lambda x: x[:2], "residual has shape"),
        ("silu_and_mul", 0, lambda x: x[:, :7], "must be even"),
        ("rotary", 0, lambda x: x[:1].expand(3, -1, -1), "q has strides"),
        ("rotary", 2, lambda x: x.long(), "must be torch.int32"),
        ("rotary", 3, lambda x: x[:0], "empty"),
        ("write_kv", 3, lambda x: x[:1], "v_cache has shape"),
        ("write_kv", 4, lambda x: x[:2], "slots has shape"),
        ("paged_attention", 0, lambda x: x[:, :3], "3 query heads cannot share 2"),
        ("paged_attention", 0, lambda x: x.new_ones(129)[1:].view_as(x), "16-byte"),
        ("paged_attention", 4, lambda x: x[:1], "lengths has shape"),
    ],
)
def test_a_refusal_names_its_cause(kernel, at, spoil, message):
    arguments = list(small_case(kernel).arguments)
    arguments[at] = spoil(arguments[at])
    with pytest.raises(InputError, match=message):
        getattr(kernels, kernel)(*arguments)


@pytest.mark.parametrize("index", [-1, 2**31 - 1])
@pytest.mark.parametrize(
    ("kernel", "at"),
    [("rotary", 2), ("write_kv", 4), ("paged_attention", 3), ("paged_attention", 4)],
)
def test_an_index_out_of_range_is_never_followed(device, kernel, at, index):
    arguments = small_case(kernel, device).arguments
    arguments[at][0] = index
    if device.type == "cpu":
        with pytest.raises(KernelError, match="is outside"):
            getattr(kernels, kernel)(*arguments)
    elif kernel == "write_kv":
        before = arguments[2].clone()
        kernels.write_kv(*arguments)
        assert (arguments[2] != before).flatten(2).any(2).sum() == 2
    else:
        result = getattr(kernels, kernel)(*arguments)
        result = arguments[0] if result is None else result
        assert result[0].isnan().all()
        assert result[1:].isfinite().all()
