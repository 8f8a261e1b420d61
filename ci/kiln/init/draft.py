"""Writes a first stack, for a person to read and change."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from textwrap import TextWrapper
from typing import Any

import yaml
from packaging.requirements import Requirement

from kiln import resources
from kiln.binaries import archs
from kiln.init.cibuildwheel import Build, Cibuildwheel, Tests
from kiln.init.survey import Survey, runtime_packages
from kiln.settings import INDEX_VARIABLE
from kiln.sources.switches import CUDA_LIBRARIES, env_line
from kiln.stack import document

SCHEMA = ".kiln/schema.json"
_GPU_ARCHS = {"rocm": "gfx90a gfx942 gfx1100", "cuda": "8.0 9.0+PTX"}
# The first torch whose wheel on PyPI is for the CUDA of debian-cuda.
_TORCH = "2.11.0"
_TORCH_FOR_ROCM = (
    f"torch for ROCm is prebuilt. Put the address of PyTorch's index for ROCm 7.2 in "
    f"{INDEX_VARIABLE}TORCH_ROCM, or in the stack's `indexes`"
)
_TRITON_FOR_ROCM = """\
  triton:
    backends: [rocm]
    source: {wheel: triton-rocm==3.6.0, index: torch-rocm}  # The version that torch requires."""
_CUDA_RUNTIME = """\
      runtime:
        python_packages: ["cuda-toolkit[{libraries}]==13.0.*"]
        setup: ln -s /opt/venv/lib/python3*/site-packages/nvidia/cu13 /usr/local/cuda
        env: {{LD_LIBRARY_PATH: /usr/local/cuda/lib}}"""
_BUILD_WHEEL = 'python -m build --wheel --no-isolation --outdir "$KILN_OUT"'
# CMake reads HIP's list of GPUs from no variable.
_HIP_ARCHS = 'export CMAKE_ARGS="$CMAKE_ARGS -DCMAKE_HIP_ARCHITECTURES=$KILN_GPU_ARCHS"'
_FOLDER = r"(_TOOLKIT)?_?(HOME|PATH|ROOT|DIR|ROOT_DIR|INSTALL_PATH)"
# For each toolchain: the names under which a setup.py may ask about it, and the answer.
_ANSWERS = {
    "cuda": {rf"(?!CUDA_HOME)(\w+_)?CUDA{_FOLDER}": "/usr/local/cuda"},
    "debian-rocm": {rf"(\w+_)?(ROCM|HIP){_FOLDER}": "/usr"},
    "amd-rocm": {rf"(?!ROCM_PATH)(\w+_)?(ROCM|HIP){_FOLDER}": "/opt/rocm"},
}
# These are answered only if the script fails without them.
_VERSIONS = {r"(\w+_)?CUDA_(VERSION_)?MAJOR(_VERSION)?": "13", r"(\w+_)?CUDA_VER(SION)?": "13.0"}
# The variables that a variant's toolchain and GPUs decide.
_OF_THE_VARIANT = {"CUDA_HOME", *archs.environment("cuda", ()), *archs.environment("rocm", ())}
_COMMENTS = {
    "gpu_libraries": "A build that falls back to the CPU fails.",
    "force_gpu_archs": "Its build script would choose the GPUs itself.",
    "dynamic_dependencies": "The image also gets what its wheel requires.",
    "provides": "Its tests never get a public copy.",
}


@dataclass
class Draft:
    found: Survey
    backends: Sequence[str]
    gpu_archs: Mapping[str, str]
    # The Pythons of portable wheels. Without any, the toolchains are Debian's.
    pythons: Sequence[str] = ()
    cibuildwheel: Cibuildwheel | None = None
    # What `text` has found for the user to look at.
    notes: list[str] = field(default_factory=list)

    def text(self) -> str:
        name = _stack_name(self.found.name)
        lines = [f"# yaml-language-server: $schema={SCHEMA}", f"name: {name}"]
        lines += ["", "variants:", *(x for each in self.backends for x in self._variant(each))]
        if portable := [each for each in self.backends if self._pythons_of(each)]:
            lines.append(
                "# Its wheels have no local version such as +cpu, which PyPI would refuse."
            )
            lines.append(f"default_variant: {portable[0]}")
        if self.found.needs_torch:
            lines += ["", "components:", *self._torch()]
        tests = self._tests()
        lines += ["", "engine:", *self._source()]
        has_others = any(each != "pytest" for each in tests.get("python_packages", ()))
        lines += _block({"provides": has_others and name}, "  ")
        lines += self._engine()
        if tests:
            lines += ["", "tests:", *_block(tests, "  ")]
        left_out = dict.fromkeys(self.cibuildwheel.left_out if self.cibuildwheel else ())
        if left_out := dict.fromkeys(" ".join(_printable(each).split()) for each in left_out):
            lines += ["", "# Not carried over from [tool.cibuildwheel]:"]
            wrapper = TextWrapper(100, "# - ", "#   ", break_on_hyphens=False)
            lines += map(wrapper.fill, left_out)
            self.notes += (f"not carried over from [tool.cibuildwheel]: {x}" for x in left_out)
        return "\n".join(lines) + "\n"

    def _pythons_of(self, backend: str) -> Sequence[str]:
        return () if backend == "rocm" else self.pythons

    def _archs_of(self, backend: str) -> str:
        return self.gpu_archs.get(backend) or _GPU_ARCHS.get(backend, "")

    def _variant(self, backend: str) -> Iterator[str]:
        yield from (f"  {backend}:", self._toolchain(backend))
        if pythons := self._pythons_of(backend):
            yield f"    pythons: [{', '.join(pythons)}]"
            if (
                self.cibuildwheel
                and (glibc := self.cibuildwheel.manylinux(pythons))
                and not self.found.packages
            ):
                yield f"    checks: {{manylinux: {glibc}}}"
        if listed := self._archs_of(backend):
            yield f"    gpu_archs: {listed}"

    def _rocm_toolchain(self) -> str:
        known = document.read(resources.TOOLCHAINS / "debian-rocm.yaml").find("gpu_archs").plain()
        compiles = all(archs.processor(arch) in known for arch in self._archs_of("rocm").split())
        needs_amd = self.found.needs_torch or self.found.gpu.needs_rocm_libraries
        return "debian-rocm" if compiles and not needs_amd else "amd-rocm"

    def _toolchain(self, backend: str) -> str:
        found = self.found
        if backend == "rocm" and self._rocm_toolchain() == "amd-rocm":
            return "    toolchain: amd-rocm"
        if backend == "rocm":
            return "    toolchain: debian-rocm  # ROCm 5.7; or amd-rocm, on AMD's image of ROCm 7.2"
        name = f"manylinux-{backend}"
        if not self.pythons:
            name = f"debian-{backend}  # or {name}, for wheels that run anywhere"
        libraries, extras = found.gpu.cuda_libraries, found.gpu.cuda_headers
        # torch brings CUDA's libraries, and loads them.
        if found.needs_torch:
            extras = [each for each in extras if each not in CUDA_LIBRARIES]
        else:
            extras = libraries + extras
        if backend == "cpu" or (found.needs_torch and not extras):
            return f"    toolchain: {name}"
        lines = ["    toolchain:", f"      extends: {name}"]
        if extras:
            lines.append(f'      python_packages: ["cuda-toolkit[{",".join(extras)}]==13.0.*"]')
        if not found.needs_torch:
            lines.append(_CUDA_RUNTIME.format(libraries=",".join([*libraries, "cudart"])))
        return "\n".join(lines)

    def _torch(self) -> Iterator[str]:
        version = self.found.torch_version or _TORCH
        for_rocm = version if "+rocm" in version else f"{version.partition('+')[0]}+rocm7.2"
        sources = {
            backend: {"wheel": f"torch=={for_rocm}", "index": "torch-rocm"}
            if backend == "rocm"
            else {"wheel": f"torch=={version}"}
            for backend in self.backends
        }
        yield from ("  torch:", "    recipe: torch")
        yield "    # Without a `source` here, the recipe compiles torch, which takes hours."
        yield from _factored({each: {"source": own} for each, own in sources.items()}, "    ")
        if "rocm" in self.backends:
            self.notes.append(_TORCH_FOR_ROCM)
            yield _TRITON_FOR_ROCM

    def _source(self) -> Iterator[str]:
        found, place = self.found, self.found.place
        yield from ("  source:", f"    path: {_flow(os.path.relpath(place.source, place.home))}")
        if found.hidden_sources:
            yield "    # Each ! brings back sources of this release that its .gitignore hides."
        tests = [f"/{place.in_source(found.tests)}"] if found.tests else []
        exclude = [*(() if found.builds_tests else tests), *found.hidden_sources]
        yield from _block({"exclude": exclude}, "    ")
        if found.verbatim:
            yield "    # The build only copies these, so editing one compiles nothing."
            pairs = (pattern.split("/", 1) for pattern in found.verbatim)
            yield f"    verbatim: {_flow([f'{sign}/{place.in_source(n)}' for sign, n in pairs])}"
        if place.subdirectory != ".":
            yield f"  subdirectory: {_flow(place.subdirectory)}"

    def _engine(self) -> Iterator[str]:
        cases = {}
        for backend in self.backends:
            own = {p: self._keys(backend, p) for p in self._pythons_of(backend) or ["3.13"]}
            if all(keys == next(iter(own.values())) for keys in own.values()):
                cases[backend] = own.popitem()[1]
            else:
                start = f"{backend} " * (len(self.backends) > 1)
                cases |= {f"{start}python{python}": keys for python, keys in own.items()}
        if switches := self.found.gpu.switches_for(self.backends):
            yield "  # The project has switches of its own, and may need one:"
            yield from (f"  # {line}" for line in switches)
            self.notes += (
                f"the project has a switch that the engine may need: {x}" for x in switches
            )
        yield from _factored(cases, "  ")

    def _keys(self, backend: str, python: str) -> dict[str, Any]:
        """Returns the engine's keys for one back end and Python. Empty ones are not written."""
        found, gpu = self.found, self.found.gpu
        build = self.cibuildwheel.build(python) if self.cibuildwheel else Build()
        has_kernels = gpu.has_kernels and {*self.backends} != {"cpu"}
        omits_archs = has_kernels and gpu.omits_archs
        lines = [*build.lines, *[_HIP_ARCHS] * (found.uses_cmake and backend == "rocm")]
        if lines or build.config_settings:
            # The project may ask for another version of torch than the stack's.
            checks = ["--skip-dependency-check"] * found.needs_torch
            lines.append(" ".join([_BUILD_WHEEL, *checks, *build.config_settings]))
        packages = sorted({*found.packages, *build.packages})
        runtime = {"packages": runtime_packages(packages), "requirements": found.requirements_file}
        return {
            "conda_environments": found.crates and {"rust": "rust"},
            "crates": found.crates,
            "gpu_libraries": has_kernels and ["*.so*"],
            "force_gpu_archs": omits_archs or (backend != "cpu" and gpu.fixes_archs),
            "needs": found.needs_torch and ["torch"],
            "packages": packages,
            "python_packages": self._from_index([*found.build_tools, *build.python_packages]),
            "requirements": build.requirements,
            "external_libraries": build.external_libraries,
            "dynamic_dependencies": found.dynamic_dependencies and not found.requirements_file,
            "runtime": {key: value for key, value in runtime.items() if value},
            "env": self._env(backend, build.env),
            # With a `build` command, a release would otherwise have no source release.
            "sdist": bool(lines and self._pythons_of(backend) and not build.lines),
            "build": "".join(f"{line}\n" for line in lines),
        }

    def _env(self, backend: str, given: Mapping[str, str]) -> dict[str, str]:
        """Returns `given`, with the variables that the project wants for this back end."""
        gpu = self.found.gpu
        answers = _ANSWERS.get(self._rocm_toolchain() if backend == "rocm" else backend, {})
        env = dict(gpu.env.get(backend, {}))
        if env:
            self.notes.append(f"{backend} turns on the project's own switches: {env_line(env)}")
        others = {"cuda": "ROCM|HIP", "rocm": "CUDA|NVCC"}.get(backend, "ROCM|HIP|CUDA|NVCC")
        is_set = {*given, *env, *_OF_THE_VARIANT, "PATH", "HOME", "MAX_JOBS"}
        for name, variable in gpu.variables.items():
            known = answers | (_VERSIONS if variable.is_required and backend == "cuda" else {})
            if value := next((v for p, v in known.items() if re.fullmatch(p, name)), None):
                env[name] = value
            elif variable.is_required and name not in is_set and not re.search(others, name):
                self.notes.append(f"setup.py may fail without {name}. Give it in `env`")
        if "CMAKE_ARGS" in env.keys() & given.keys():
            env["CMAKE_ARGS"] = f"{given['CMAKE_ARGS']} {env['CMAKE_ARGS']}"
        for name in sorted(given.keys() & _OF_THE_VARIANT):
            self.notes.append(f"[tool.cibuildwheel] sets {name}, which the variant now does")
        return {k: v for k, v in given.items() if k not in _OF_THE_VARIANT} | env

    def _tests(self) -> dict[str, Any]:
        found, place = self.found, self.found.place
        python, home = [*self.pythons, "3.13"][0], place.home.relative_to(place.source).as_posix()
        own = self.cibuildwheel.tests(python, home) if self.cibuildwheel else None
        folders = [place.in_home(found.tests)] if found.tests else []
        if own:
            packages = [
                *own.python_packages,
                *map(str, found.test_packages(own.extras, own.groups)),
            ]
            files = [name for name in own.files if self._is_test_file(name)] or folders
        elif folders:
            own, files = Tests(lines=[f"pytest {shlex.quote(folders[0])}"]), folders
            packages = [*map(str, found.test_packages())]
        else:
            return {}
        command = "\n".join(own.lines)
        if "pytest" in command:
            files += map(place.in_home, found.test_settings)
            packages += ["pytest"] * all(Requirement(text).name != "pytest" for text in packages)
        area = {"command": command + "\n" * (len(own.lines) > 1), "env": own.env}
        return {
            # Without this key, the stack would ask for a folder `tests`.
            "files": [*dict.fromkeys(files)] or [place.in_home("pyproject.toml")],
            "packages": sorted({*own.packages}),
            "python_packages": self._from_index(packages),
            "requirements": own.requirements,
            "areas": {"all": area},
        }

    def _is_test_file(self, name: str) -> bool:
        """The whole project is not copied, as its packages would hide the installed ones."""
        path = self.found.place.home / name
        is_inside = not name.startswith(("..", "/")) and path.exists()
        if not is_inside and self.cibuildwheel:
            self.cibuildwheel.left_out.append(f"the tests name {name}, which this folder lacks")
        return is_inside and not self.found.place.project.is_relative_to(path)

    def _from_index(self, requirements: Iterable[str]) -> list[str]:
        built = ["torch"] * self.found.needs_torch
        parsed = map(Requirement, requirements)
        return [*dict.fromkeys(str(r) for r in parsed if not r.url and r.name not in built)]


def _stack_name(text: str) -> str:
    return "-".join(re.findall("[a-z0-9]+", text.lower()))[:64].strip("-") or "project"


def _factored(cases: Mapping[str, Mapping[str, Any]], indent: str) -> Iterator[str]:
    """Writes the keys and variables that all cases share once, and the others under `when`."""
    first = next(iter(cases.values()))
    shared = {k: v for k, v in first.items() if all(each[k] == v for each in cases.values())}
    env = first.get("env", {}).items()
    env = {k: v for k, v in env if all(each["env"].get(k) == v for each in cases.values())}
    when = {
        words: {k: v for k, v in keys.items() if k not in shared}
        | {"env": {k: v for k, v in keys.get("env", {}).items() if k not in env}}
        for words, keys in cases.items()
    }
    when = {words: keys for words, keys in when.items() if any(keys.values())}
    return _block(shared | {"env": env, "when": when}, indent)


def _block(keys: Mapping[str, Any], indent: str) -> Iterator[str]:
    """Writes the keys that have a value. Only short mappings and lists stay on one line."""
    for key, value in keys.items():
        if not value:
            continue
        start, comment = f"{indent}{_flow(key) if ' ' not in key else key}:", _COMMENTS.get(key)
        if isinstance(value, dict) and (key in ("when", "areas") or _is_long(value)):
            yield start
            if key == "env":
                yield from (f"{indent}  {_flow(k)}: {_flow(v)}" for k, v in value.items())
            else:
                yield from _block(value, f"{indent}  ")
        elif (
            isinstance(value, str) and value.endswith("\n") and _printable(value) == value.lstrip()
        ):
            yield from (f"{start} |", *(f"{indent}  {line}" for line in value.splitlines()))
        else:
            yield f"{start} {_flow(value)}" + (f"  # {comment}" if comment else "")


def _is_long(mapping: Mapping[str, Any]) -> bool:
    return not all(mapping.values()) or len(_flow(mapping)) > 80


def _flow(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{{', '.join(f'{_flow(k)}: {_flow(v)}' for k, v in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_flow, value))}]"
    if isinstance(value, bool):
        return str(value).lower()
    # Any other text is quoted, so that no reader takes it for a number, a truth value or syntax.
    if re.fullmatch(r"[A-Za-z_./][\w./-]*", value, re.ASCII) and yaml.safe_load(value) == value:
        return str(value)
    return yaml.dump(value, default_style='"', width=1 << 30, allow_unicode=True).rstrip("\n")


def _printable(text: str) -> str:
    return "".join(each if each.isprintable() or each == "\n" else " " for each in text)
