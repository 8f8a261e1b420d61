"""Runs every kernel on a device, against the reference in float64 on the CPU."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ember import kernels, library, reference
from ember.cases import Case, Cases

# A 16-bit result may be off by two roundings. float32 also gathers error in its sums.
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2**-9, torch.bfloat16: 2**-6}


def run(device: torch.device) -> bool:
    """Print a line for each kernel and element type, and tell whether all passed."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    print(f"testing on {device}: {name}, {kernels.architecture(device)}, torch {torch.__version__}")
    for backend in library.shipped().keys() - {"cpu"} if device.type == "cpu" else ():
        why = "the CPU was asked for" if torch.cuda.is_available() else "this torch sees no GPU"
        print(f"the {backend} kernels are NOT tested: {why}")

    passed = failed = 0
    for label, dtype in kernels.DTYPES.items():
        results: dict[str, list[tuple[float, str]]] = {}
        for case in _cases(Cases(dtype, device)):
            results.setdefault(case.kernel, []).append((error_of(case), case.shape))
        for kernel, errors in results.items():
            worst, shape = max(errors)
            good = worst <= TOLERANCES[dtype]
            passed, failed = passed + good, failed + (not good)
            verdict = "ok" if good else f"FAILED at {shape}"
            print(f"{kernel:16} {label:9} {len(errors):2} shapes, error {worst:.1e}  {verdict}")
    print(f"{passed} passed, {failed} failed")
    return not failed


def error_of(case: Case) -> float:
    """Return the largest error in a kernel's result and in its arguments, which it may write."""
    exact = [_exact(x) if isinstance(x, Tensor) else x for x in case.arguments]
    wanted = getattr(reference, case.kernel)(*exact)
    got = getattr(kernels, case.kernel)(*case.arguments)
    pairs = zip((got, *case.arguments), (wanted, *exact), strict=True)
    return max(distance(_exact(x), y) for x, y in pairs if isinstance(y, Tensor))


def distance(got: Tensor, wanted: Tensor) -> float:
    """Return the largest difference, relative to the element's size plus that of a typical one."""
    if got.shape != wanted.shape or not torch.equal(got.isnan(), wanted.isnan()):
        return math.inf
    got, wanted = got.double().nan_to_num(), wanted.double().nan_to_num()
    scale = wanted.abs() + wanted.square().mean().sqrt()
    return float(((got - wanted).abs() / scale.clamp(min=1e-30)).max())


def _exact(x: Tensor) -> Tensor:
    return x.to("cpu", torch.float64 if x.is_floating_point() else x.dtype, copy=True)


def _cases(make: Cases) -> Iterator[Case]:
    """Shapes of real models, and those that take each kernel down its other paths."""
    for rows, width in ((1, 8), (7, 576), (33, 4096), (5, 1001), (2, 4099), (3, 40960)):
        yield make.rms_norm(rows, width)
        yield make.add_rms_norm(rows, width)
        yield make.silu_and_mul(rows, width)
    for tokens, heads, kv_heads, size in ((1, 9, 3, 64), (67, 32, 8, 128), (5, 3, 1, 6)):
        yield make.rotary(tokens, heads, kv_heads, size)
        yield make.write_kv(tokens, kv_heads, size)
    for heads, kv_heads in ((2, 2), (9, 3), (8, 2), (14, 2), (20, 1)):
        for size in (8, 64, 80, 128, 256):
            yield make.paged_attention([1, 15, 16, 17, 100], heads, kv_heads, size)
        yield make.paged_attention([1500, 3, 257], heads, kv_heads, 128)
