"""Which of NVIDIA's wheels holds a header, as cuda-toolkit names its extras."""

import re

LIBRARIES = ("cublas", "cufft", "curand", "cusolver", "cusparse", "nvrtc")
# A program needs nothing of these to run.
HEADERS_ONLY = {"nvml": "nvml", "nvtx3/": "nvtx", "cuda_profiler_api": "profiler"}
_EXTRAS = {name: name for name in LIBRARIES} | HEADERS_ONLY
_INCLUDE = re.compile(rf"(?m)^\s*#\s*include\s*<({'|'.join(_EXTRAS)})\S*\.h(?:pp)?>")


def included(source: str) -> set[str]:
    return {_EXTRAS[start] for start in _INCLUDE.findall(source)}


def extra_of(header: str) -> str | None:
    return next((extra for start, extra in _EXTRAS.items() if header.startswith(start)), None)
