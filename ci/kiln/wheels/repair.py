"""Gives a wheel its own copy of each library that its users may lack, with auditwheel's repair.

docker/linked.py has found and kept the libraries. auditwheel's own search is not used, as it would
look on this machine. Plain Bake runs this file in the toolchain, as it does stamp.py.
"""

import json
import os
import posixpath
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast
from zipfile import ZipFile, ZipInfo

from packaging.utils import canonicalize_name

from kiln.binaries import library
from kiln.binaries.library import Library
from kiln.errors import KilnError
from kiln.files import link_or_copy
from kiln.wheels import linking, metadata, pins, tags
from kiln.wheels.rewrite import rewrite

SBOM = "sboms/kiln.cdx.json"
# The libraries of NVIDIA, AMD and torch. A process may load only the user's own copy of each.
VENDOR_LIBRARIES = tuple(
    f"lib{name}"
    for name in re.findall(
        r"\S+",
        """cublas* cuda.so* cudadebugger* cudart* cudnn* cufft* cufile* cupti* curand* cusolver*
        cusparse* cutensor* nccl* npp[cis]* nvblas* nvcomp* nvcuvid* nvfatbin* nvidia-* nvinfer*
        nvJitLink* nvjpeg* nvonnxparser* nvoptix* nvperf* nvrtc* nvshmem* nvToolsExt* nvtx* nvvm*
        amd_comgr* amd_smi* amdhip64* drm_amdgpu* hipblas* hipfft* hiprand* hiprtc* hipsolver*
        hipsparse* hiptensor* hsa-* hsakmt* migraphx* MIOpen* rccl* rocalution* rocblas* rocdecode*
        rocfft* rocjpeg* rocm-* rocm_* rocprofiler* rocrand* rocshmem* rocsolver* rocsparse*
        roctracer* roctx* c10.so* c10_* torch.so* torch_*""",
    )
)
# A copy of one of these does not work: it loads the system's drivers or plug-ins, which link to
# the original, or it must be the first library of its process. `!PATTERN` has one copied anyway.
_BOUND_TO_SYSTEM = (
    *("libibverbs", "librdmacm", "libmlx5", "libefa", "libfabric", "libuc[mpst]"),
    *("libmpi", "libmpi_*", "libmpich*", "libpmix", "lib[alt]san"),
)
_OPENMP = re.compile(r"lib(gomp|omp|iomp5)\.so[.0-9]*")
_OPENMP_OF_TORCH = "libgomp.so.1"
_LIBPYTHON = re.compile(r"libpython3\.[0-9]+\.so(\.[0-9])*")
_IN_DATA = re.compile(r"([^/]+\.data/)(\w+)/(.*)")

# What docker/linked.py says of one library.
Linked = Mapping[str, Any]


@dataclass(frozen=True)
class Needs:
    """The libraries that a wheel needs from outside, and who is to supply each."""

    libraries: Sequence[Library]
    linked: Sequence[Linked]
    # The Python and the CPU that the wheel was built for.
    target: tags.Target
    # The wheel's requirements, and the names of the libraries in the wheels that it pins.
    requires: Sequence[str]
    pinned: Collection[str]
    # All of the step's `external_libraries`, and those of them that are its toolchain's.
    external: Sequence[str]
    of_toolchain: Sequence[str]

    @cached_property
    def copies(self) -> dict[str, Linked]:
        """The libraries to copy into the wheel, with those that they need in turn."""
        return self.closure(name for each in self._own for name in each.needed)

    @property
    def provided(self) -> set[str]:
        """The libraries that come with the GPU's software or with a required package."""
        needed = (name for each in self._own for name in each.needed)
        return {*self.pinned, *filter(self._is_provided, needed)}

    @cached_property
    def patches(self) -> dict[str, list[str]]:
        """Maps each binary that the repair changes to the libraries that it copies or unlinks."""
        found = {}
        for each in self._own:
            # An extension takes Python's symbols from the interpreter, which may have no libpython.
            is_module = each.path.endswith(".so") and each.python_symbols
            unlinked = filter(_LIBPYTHON.fullmatch, each.needed if is_module else ())
            found[each.path] = [*self.closure(each.needed), *unlinked]
        return {path: names for path, names in found.items() if names}

    @property
    def kept_folders(self) -> list[str]:
        """The folders of the libraries that stay outside. A RUNPATH keeps its entries for those."""
        paths = (e["path"] for e in self.linked if e["path"] and e["name"] not in self.copies)
        folders = {posixpath.dirname(path) for path in paths}
        return sorted(f for f in folders if not f"{f}/".startswith(linking.BUILD_FOLDERS))

    def closure(self, names: Iterable[str]) -> dict[str, Linked]:
        found, pending = dict[str, Linked](), list(names)
        while pending:
            if (name := pending.pop()) not in found and self._is_copied(name):
                found[name] = self._by_name[name]
                pending += found[name]["needed"]
        return dict(sorted(found.items()))

    @cached_property
    def _own(self) -> list[Library]:
        return [each for each in self.libraries if each.machine == self.target.machine]

    @cached_property
    def _held(self) -> set[str]:
        return tags.names_of(self._own)

    @cached_property
    def _by_name(self) -> dict[str, Linked]:
        return {each["name"]: each for each in self.linked}

    @cached_property
    def _uses_torch(self) -> bool:
        names = {*self._held, *self.pinned, *(name for e in self._own for name in e.needed)}
        is_linked = any(
            tags.matches(name, ["libc10", "libtorch", "libtorch_cpu"]) for name in names
        )
        return is_linked or self._requires_any({"torch"}, with_extras=False)

    def _requires_any(self, packages: Collection[str], *, with_extras: bool) -> bool:
        """A requirement for another platform or Python does not count, as pip would skip it."""
        return any(
            with_extras if "extra" in str(each.marker) else self.target.needs(each)
            for each in filter(None, map(pins.parse, self.requires))
            if canonicalize_name(each.name) in packages
        )

    def _is_copied(self, name: str) -> bool:
        if "file" not in self._by_name.get(name, ()) or name in self._held:
            return False
        # With a second OpenMP runtime, torch's thread count and thread pool would not apply.
        is_shared = bool(_OPENMP.fullmatch(name)) and self._uses_torch
        is_external = tags.matches(posixpath.basename(name), (*_BOUND_TO_SYSTEM, *self.external))
        return not (is_shared or is_external or self._is_provided(name))

    def _is_provided(self, name: str) -> bool:
        found = self._by_name.get(name, {})
        if name in self.pinned or found.get("is_vendors") or tags.matches(name, VENDOR_LIBRARIES):
            return True
        holders = {*found.get("holders", ()), *(["torch"] if name == _OPENMP_OF_TORCH else ())}
        # A package of an extra counts only for a library that the stack leaves to the user.
        if self._requires_any(holders, with_extras=tags.matches(name, self.external)):
            return True
        is_torch = any(tags.matches(each, ["libc10"]) for each in self._held)
        if "torch" in holders and self._uses_torch and not is_torch:
            return True
        # A toolchain can name further libraries of its GPU's software, but none of a distribution.
        is_packaged = found.get("purl", "").startswith(("pkg:deb/", "pkg:conda/"))
        return tags.matches(name, self.of_toolchain) and not is_packaged


def for_container(machine: str) -> dict[str, Sequence[str]]:
    """The libraries that docker/linked.py need not keep, as no repair copies them."""
    promised = sorted(tags.policies(machine)[-1].libraries)
    return {"promised_libraries": promised, "vendor_libraries": VENDOR_LIBRARIES}


def add_kept(output: Path, folder: Path) -> None:
    """Give `folder` the libraries that a compile's output has kept."""
    for file in output.glob("libraries/*/*"):
        if not (target := folder / file.relative_to(output)).exists():
            link_or_copy(file, target)


def find_patchelf() -> Path | None:
    """The program of the patchelf package that kiln pins. Another release gives other bytes."""
    from importlib.metadata import distributions

    for package in distributions(name="patchelf"):
        for file in package.files or ():
            if file.name == "patchelf" and (path := Path(str(file.locate()))).is_file():
                return path.resolve()
    return None


def repair(wheel: Path, needs: Needs, output: Path, patchelf: Path | None, folder: Path) -> Path:
    """Write the repaired wheel to `folder`. `output` is the folder that has the kept libraries."""
    if patchelf is None:
        raise KilnError(
            f"{wheel.name} needs a repair, and kiln's patchelf package is not installed",
            "Install kiln again, with its dependencies.",
        )
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as name:
        work, added = Path(name).resolve(), dict[str, Path]()
        # A builder mounts the program without its mode.
        shutil.copyfile(patchelf, work / "patchelf")
        (work / "patchelf").chmod(0o755)
        for top, members in _by_installed_folder(wheel, needs.patches).items():
            added |= _repair_members(wheel, top, members, needs, output.resolve(), work)
        if needs.copies:
            about = metadata.read(wheel)
            (work / "sbom").write_text(json.dumps(_sbom(about.name, needs, added), indent=1))
            added[f"{about.folder}/{SBOM}"] = work / "sbom"
        rewrite(wheel, {}, folder / wheel.name, added=added)
    return folder / wheel.name


def _by_installed_folder(wheel: Path, members: Collection[str]) -> dict[str, dict[str, str]]:
    """Groups the binaries by the folder that pip installs them below, with their paths in it.

    No RUNPATH leads from the environment's top to site-packages on every system, so a file of
    .data/data gets copies beside it. auditwheel moves a script to site-packages instead, which
    would break one that finds other libraries by $ORIGIN.
    """
    groups: dict[str, dict[str, str]] = {}
    for each in library.of_wheel(wheel, members, gpu=False, linkage=True):
        top, path = "", each.path
        if found := _IN_DATA.fullmatch(path):
            assert each.linkage
            if found[2] in ("platlib", "purelib"):
                path = found[3]
            elif found[2] == "data":
                top, path = f"{found[1]}data/", found[3]
            elif found[2] == "scripts" and "ORIGIN" in "".join(each.linkage.search_path):
                top, path = f"{found[1]}data/", f"bin/{found[3]}"
        groups.setdefault(top, {})[path] = each.path
    return groups


def _repair_members(
    wheel: Path, top: str, members: Mapping[str, str], needs: Needs, output: Path, work: Path
) -> dict[str, Path]:
    """Repair a wheel of only these binaries. Returns the changed and the new files, by member."""
    folder = Path(tempfile.mkdtemp(dir=work))
    (folder / "repaired").mkdir()
    part = folder / f"{wheel.name.partition('-')[0]}-0-py3-none-any.whl"
    with ZipFile(wheel) as source, ZipFile(part, "w") as archive:
        for path, member in members.items():
            (info := ZipInfo(path)).external_attr = source.getinfo(member).external_attr
            with source.open(member) as content, archive.open(info, "w", force_zip64=True) as copy:
                shutil.copyfileobj(content, copy)
        archive.writestr("part.dist-info/RECORD", "")
    files = {name: str(output / each["file"]) for name, each in needs.copies.items()}
    job = {
        "wheel": str(part),
        "suffix": ".data-libs" if top else ".libs",
        "needs": {p: {n: files.get(n) for n in needs.patches[m]} for p, m in members.items()},
        "folders": needs.kept_folders,
    }
    # auditwheel changes the working folder, so it gets a process of its own.
    env = {"PATH": str(work), "TMPDIR": str(work)}
    env["PYTHONPATH"] = os.pathsep.join(str(Path(each).absolute()) for each in sys.path)
    done = subprocess.run(
        [sys.executable, "-m", "kiln.wheels.repair"],
        input=json.dumps(job),
        cwd=folder,
        env=os.environ | env,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode:
        raise KilnError(
            f"auditwheel cannot repair {wheel.name}: {done.stderr.strip()[-500:]}",
            "Link that library statically, or leave it to users with external_libraries.",
        )
    found = {}
    with ZipFile(folder / "repaired" / part.name) as archive:
        for info in archive.infolist():
            if not (info.is_dir() or info.filename.startswith("part.dist-info/")):
                file = Path(archive.extract(info, folder / "files"))
                is_plain = info.filename in members and not info.external_attr >> 16 & 0o100
                file.chmod(0o644 if is_plain else 0o755)
                found[members.get(info.filename, top + info.filename)] = file
    return found


def _sbom(project: str, needs: Needs, members: Collection[str]) -> dict[str, Any]:
    """A CycloneDX document of the copies, with the package that each came from."""
    components: dict[str, dict[str, Any]] = {}
    for each in needs.copies.values():
        _, sha256, file = each["file"].split("/")
        places = sorted(name for name in members if f"-{sha256[:8]}." in name.rpartition("/")[2])
        components[sha256] = {
            "type": "library",
            "bom-ref": f"{each['purl']}#{file}",
            "name": each["package"],
            **({"version": each["version"]} if each["version"] else {}),
            "purl": each["purl"],
            "hashes": [{"alg": "SHA-256", "content": sha256}],
            "evidence": {"occurrences": [{"location": name} for name in places]},
        }
    purl, listed = f"pkg:pypi/{project}", list(components.values())
    wheel = {"type": "library", "bom-ref": purl, "name": project, "purl": purl}
    return {
        "bomFormat": "CycloneDX",
        "specVersion": "1.5",
        "version": 1,
        "metadata": {"component": wheel},
        "components": listed,
        "dependencies": [{"ref": purl, "dependsOn": [each["bom-ref"] for each in listed]}],
    }


def _run_auditwheel(job: Mapping[str, Any]) -> None:
    from auditwheel.patcher import _Patchelf
    from auditwheel.repair import repair_wheel

    class Patcher(_Patchelf):
        """Keeps the RUNPATH entries that lead out of the wheel, to libraries that stay there."""

        def kept(self, file: Path) -> list[str]:
            is_own = os.path.relpath(file) in job["needs"]
            return [
                each
                for each in self.get_rpath_direct(file).split(":")
                if posixpath.normpath(each) in job["folders"] or (is_own and "ORIGIN" in each)
            ]

        def set_rpath(self, file_name: Path, rpath: str) -> None:
            folders = filter(None, [*rpath.split(":"), *self.kept(file_name)])
            super().set_rpath(file_name, ":".join(dict.fromkeys(folders)))

        def clear_rpath(self, file_name: Path) -> None:
            if self.kept(file_name):
                self.set_rpath(file_name, "")
            else:
                super().clear_rpath(file_name)

    references = {
        Path(path): {"": SimpleNamespace(libs={n: file and Path(file) for n, file in libs.items()})}
        for path, libs in job["needs"].items()
    }
    repair_wheel(
        cast(Any, SimpleNamespace(full_external_refs=references)),
        Path(job["wheel"]),
        [""],
        job["suffix"],
        Path("repaired"),
        update_tags=False,
        patcher=Patcher("patchelf"),
        strip=False,
        zip_compression_level=0,
    )


if __name__ == "__main__":
    try:
        _run_auditwheel(json.load(sys.stdin))
    except (subprocess.CalledProcessError, OSError, ValueError) as error:
        sys.exit(str(error))
