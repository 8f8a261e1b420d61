"""Finds what a project's files say that its build needs: switches, and CUDA's headers.

Each switch is worded as a line of a stack.
"""

import json
import re
import tarfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

_SCRIPT = re.compile(r"(?:.*/)?(?:CMakeLists\.txt|[^/]*\.cmake)|setup[^/]*(?:/.*)?\.py")
_GPU_WORDS = {"cuda": "CUDA", "rocm": "HIP|ROCM"}
_FROM_SOURCE = r"\w*(?:FORCE_BUILD|FROM_SOURCE|FORCE_SOURCE\w*|FORCE_COMPILE)"

# A path in the source, and that file's text.
Scripts = Iterable[tuple[str, str]]

CUDA_LIBRARIES = ("cublas", "cufft", "curand", "cusolver", "cusparse", "nvrtc")
# A header's start -> the extra of cuda-toolkit that holds it. Only a build needs these.
_HEADERS_ONLY = {"nvml": "nvml", "nvtx3/": "nvtx", "cuda_profiler_api": "profiler"}
_EXTRAS = {name: name for name in CUDA_LIBRARIES} | _HEADERS_ONLY
_INCLUDE = re.compile(rf"(?m)^\s*#\s*include\s*<({'|'.join(_EXTRAS)})\S*\.h(?:pp)?>")


def scripts_in(folder: Path, files: Iterable[str] | None = None) -> Iterator[tuple[str, str]]:
    names = (str(p.relative_to(folder)) for p in folder.rglob("*")) if files is None else files
    for name in sorted(filter(_SCRIPT.fullmatch, names)):
        if (folder / name).is_file():
            yield name, (folder / name).read_text(errors="replace")


def scripts_in_archive(archive: Path) -> Iterator[tuple[str, str]]:
    if tarfile.is_tarfile(archive):
        with tarfile.open(archive) as tar:
            for member in filter(tarfile.TarInfo.isfile, tar):
                name = member.name.partition("/")[2]
                if _SCRIPT.fullmatch(name) and (stream := tar.extractfile(member)):
                    yield name, stream.read().decode(errors="replace")


def for_gpu(scripts: Scripts, backend: str, env: Mapping[str, str]) -> list[str]:
    """Returns the switches that turn on the project's GPU code, and that `env` does not set."""
    words, found = _GPU_WORDS[backend], list[str]()
    arguments = env.get("CMAKE_ARGS", "")
    for name, text in scripts:
        if name.endswith(".py"):
            found += _variables(text, rf"\w*(?:FORCE|USE|WITH|ENABLE)_(?:{words})", env)
            continue
        option = rf'(?i:option)\s*\(\s*((?:\w+_)?(?:{words}))\s+"[^"]*"\s*(?i:OFF|FALSE)?\s*\)'
        for switch in re.findall(option, text):
            if not re.search(rf"-D{switch}\b", arguments):
                found.append(with_flag("CMAKE_ARGS", f"-D{switch}=ON", env))
    return list(dict.fromkeys(found))


def for_source_build(scripts: Scripts, env: Mapping[str, str]) -> list[str]:
    """Returns the switches that keep the project from downloading a prebuilt wheel."""
    texts = (text for name, text in scripts if name.endswith(".py"))
    return list(dict.fromkeys(x for text in texts for x in _variables(text, _FROM_SOURCE, env)))


def with_flag(name: str, flag: str, env: Mapping[str, str]) -> str:
    return _line(name, f"{env.get(name, '')} {flag}".strip())


def cuda_extras_included(source: str) -> set[str]:
    """Returns the extras of cuda-toolkit that hold the headers which a source file includes."""
    return {_EXTRAS[start] for start in _INCLUDE.findall(source)}


def cuda_extra_of(header: str) -> str | None:
    return next((extra for start, extra in _EXTRAS.items() if header.startswith(start)), None)


def _variables(text: str, pattern: str, env: Mapping[str, str]) -> Iterator[str]:
    """Yields each matching variable, set to the value that its line compares it with."""
    for name, rest in re.findall(rf"""["']({pattern})["'](.*)""", text):
        value = re.search(r"""==\s*["'](1|(?i:true|on|yes))["']""", rest)
        if name not in env:
            yield _line(name, value[1] if value else "1")


def _line(name: str, value: str) -> str:
    return f"env: {{{name}: {json.dumps(value)}}}"
