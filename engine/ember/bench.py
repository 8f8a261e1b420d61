"""Times each kernel beside torch's ways to do the same, and beside a plain copy."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator

import msgspec
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ember import kernels, reference
from ember.cases import Case, Cases

Call = Callable[[], object]
ROUNDS = 15


class Row(msgspec.Struct):
    kernel: str
    shape: str
    bytes: int
    ember_us: float
    torch_us: dict[str, float]
    speedup: float  # over the fastest of torch's ways
    copy_fraction: float


class Report(msgspec.Struct):
    device: str
    torch: str
    dtype: str
    tensor_mib: int
    copy_gb_per_s: float
    kernels: list[Row]

    def table(self) -> str:
        lines = [
            f"{self.device}, torch {self.torch}, {self.dtype}, tensors of {self.tensor_mib} MiB; "
            f"a copy moves {self.copy_gb_per_s:.0f} GB/s",
            f"{'kernel':16}{'shape':22}{'ember us':>9}{'of copy':>9}{'speedup':>9}  torch us",
        ]
        for row in self.kernels:
            ways = ", ".join(f"{way} {us:.1f}" for way, us in row.torch_us.items())
            lines.append(
                f"{row.kernel:16}{row.shape:22}{row.ember_us:9.1f}{row.copy_fraction:9.0%}"
                f"{row.speedup:9.2f}  {ways}"
            )
        return "\n".join(lines)


def run(device: torch.device, dtype: str, mib: int | None) -> Report:
    """Measure on tensors of `mib` MiB: by default over four times a GPU's L2, and 32 on a CPU."""
    name = f"CPU ({kernels.architecture(device)}, {torch.get_num_threads()} threads)"
    if device.type == "cuda":
        torch.cuda.set_device(device)
        gpu = torch.cuda.get_device_properties(device)
        name, mib = gpu.name, mib or 1 << (4 * gpu.L2_cache_size >> 20).bit_length()
    mib = mib or 32
    source = torch.randn(mib * 2**20 // 4, device=device)
    copy = functools.partial(torch.empty_like(source).copy_, source)
    bytes_per_us = 2 * source.nbytes / _time({"copy": copy}, device)["copy"]

    rows = []
    element = kernels.DTYPES[dtype]
    for case in _cases(Cases(element, device), source.nbytes // element.itemsize):
        own = functools.partial(getattr(kernels, case.kernel), *case.arguments)
        times = _time({"ember": own, **_torch_ways(case, device)}, device)
        us = times.pop("ember")
        speedup, fraction = min(times.values()) / us, case.traffic / us / bytes_per_us
        rows.append(Row(case.kernel, case.shape, case.traffic, us, times, speedup, fraction))
    return Report(name, str(torch.__version__), dtype, mib, bytes_per_us / 1000, rows)


def _cases(make: Cases, elements: int) -> Iterator[Case]:
    """The shapes of Llama 3 8B, with enough tokens for each main tensor to hold `elements`."""
    yield make.rms_norm(elements // 4096, 4096)
    yield make.add_rms_norm(elements // 4096, 4096)
    yield make.silu_and_mul(elements // 14336 + 1, 14336)
    yield make.rotary(elements // 4096, 32, 8, 128)
    tokens = elements // 1024
    yield make.write_kv(tokens, 8, 128)
    for sequences in (64, 4):
        yield make.paged_attention([tokens // sequences] * sequences, 32, 8, 128)


def _torch_ways(case: Case, device: torch.device) -> dict[str, Call]:
    function = _gather_and_attend
    if case.kernel != "paged_attention":
        function = getattr(reference, case.kernel)
    ways = {"eager": function}
    if device.type == "cuda":  # On a CPU torch.compile needs a C++ compiler, which images lack.
        ways["compiled"] = torch.compile(function, dynamic=False, fullgraph=True)
    calls: dict[str, Call] = {n: functools.partial(way, *case.arguments) for n, way in ways.items()}
    if case.kernel == "paged_attention" and device.type == "cuda" and torch.__version__ >= "2.11":
        calls["flex"] = _flex_attention(*case.arguments)
    return calls


def _gather_and_attend(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, page_table: Tensor, lengths: Tensor
) -> Tensor:
    """The sequences are equally long, which spares torch a mask and opens its fastest kernels."""
    k, v = (cache[page_table].flatten(1, 2).transpose(1, 2) for cache in (k_cache, v_cache))
    return scaled_dot_product_attention(q[:, :, None], k, v, enable_gqa=True)[:, :, 0]


def _flex_attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, page_table: Tensor, lengths: Tensor
) -> Call:
    """FlexAttention reads pages where they lie, if its block mask is the page table."""
    from torch.nn.attention.flex_attention import BlockMask, flex_attention

    size, (sequences, width) = kernels.PAGE_SIZE, page_table.shape
    pages = page_table.new_zeros(sequences, 1, 1, len(k_cache))
    pages[:, 0, 0, :width] = page_table
    counts = page_table.new_full((sequences, 1, 1), width)
    mask = BlockMask.from_kv_blocks(
        torch.zeros_like(counts),  # no page is partly filled
        torch.zeros_like(pages),
        counts,
        pages,
        BLOCK_SIZE=(size, size),
        seq_lengths=(1, len(k_cache) * size),
        compute_q_blocks=False,
    )
    k, v = (cache.flatten(0, 1).transpose(0, 1)[None] for cache in (k_cache, v_cache))
    attend, tiles = torch.compile(flex_attention, dynamic=False), {"BLOCK_M": size, "BLOCK_N": size}
    return lambda: attend(
        q[:, :, None], k, v, block_mask=mask, enable_gqa=True, kernel_options=tiles
    )


def _time(calls: dict[str, Call], device: torch.device) -> dict[str, float]:
    """Return median microseconds. The calls take turns, so that drift falls on all alike."""
    timers = {
        name: (_gpu_timer if device.type == "cuda" else _cpu_timer)(call)
        for name, call in calls.items()
    }
    rounds = [{name: timer() for name, timer in timers.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(times[name] for times in rounds) for name in calls}


def _cpu_timer(call: Call) -> Callable[[], float]:
    def timer() -> float:
        start = time.perf_counter()
        call()
        return (time.perf_counter() - start) * 1e6

    return timer


def _gpu_timer(call: Call, repeats: int = 20) -> Callable[[], float]:
    """Replay a graph of the call, which leaves Python's time out for ember and torch alike."""
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(repeats):
            call()

    def timer() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1000 / repeats

    return timer
