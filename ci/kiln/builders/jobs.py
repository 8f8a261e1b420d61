"""Writes the folder that a container finds at /kiln: its scripts, and what they are to do.

Values from a stack travel in these files, so no shell, Dockerfile or template ever parses them.
"""

import hashlib
import io
import json
import shlex
import tarfile
import tempfile
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from kiln import masking, resources
from kiln.builders.protocol import Need, Task
from kiln.files import EPOCH, sha256_file
from kiln.plan import cache_versions
from kiln.plan.steps import MAIN_SOURCE, VENV, BuildStep, Copy, Extra, InstallLayer
from kiln.resources import CONDA_FILES, LAYER_FILES, NEED_FILES, STEP_FILES
from kiln.sources.kinds import Download
from kiln.sources.tree import date_by_content
from kiln.wheels import repair, tags
from kiln.wheels.stamp import Stamp
from kiln.wheels.tags import PLATFORMS

LAYER_COMMAND = ["sh", "/kiln/enter.sh", "sh", "/kiln/install.sh"]
PROBE_COMMAND = [f"{VENV}/bin/python", "/kiln/capacity.py"]
NEED_COMMAND = ["sh", "/kiln/enter.sh", "python", "-B", "/kiln/environment.py"]
SHELL_COMMAND = ["sh", "/kiln/enter.sh", "python", "-B", "/kiln/shell.py"]
STEP_COMMAND = ["sh", "/kiln/enter.sh", "python", "-B", "/kiln/step.py"]
# The ids of the secret that is a JSON object of several, and of one that is a single value.
ALL_SECRETS, ONE_SECRET = "kiln-secrets", "kiln-secret-{}"
# What a container gets beside a step's `script`.
_SCRIPT_FILES = ("step.Dockerfile", "enter.sh", "bytecode.py", "masking.py")


def write_layer(layer: InstallLayer, folder: Path, identity: str = "") -> Path:
    """`identity` names the layers up to this one, and goes into the builder's cache key."""
    before = [*map(_copy_command, range(len(layer.early_files)), layer.early_files)]
    before += layer.before_packages
    files: dict[str, str | bytes] = {
        **{f"copy-{index}.tar": _tar(copy) for index, copy in enumerate(layer.early_files)},
        "python": layer.python,
        # A new cache version must miss the builder's own cache too.
        "cache-version": str(cache_versions.INSTALL),
        **({"nonce": layer.nonce} if layer.nonce else {}),
        **({"identity": identity} if identity else {}),
        "packages": "\n".join(layer.packages),
        "requirements.txt": layer.requirements,
        **{f"before-{index:04}.sh": text for index, text in enumerate(before)},
        **{f"setup-{index:04}.sh": command for index, command in enumerate(layer.setup)},
    }
    scripts = LAYER_FILES + layer.scripts
    if layer.conda:
        return write_job(folder, scripts + CONDA_FILES, files | {"conda.json": layer.conda})
    return write_job(folder, scripts, files)


def _tar(copy: Copy) -> bytes:
    """It lists no folders, so that unpacking it keeps those of the image, and its links to them."""
    content = io.BytesIO()
    with tempfile.TemporaryDirectory() as work, tarfile.open(fileobj=content, mode="w") as archive:
        copy.tree.copy_to(folder := Path(work, "files"))
        for name in copy.tree.files:
            member = archive.gettarinfo(folder / name, name)
            member.uid, member.gid, member.uname, member.gname, member.mtime = 0, 0, "", "", EPOCH
            archive.addfile(
                member, io.BytesIO((folder / name).read_bytes()) if member.size else None
            )
    return content.getvalue()


def _copy_command(index: int, copy: Copy) -> str:
    """The command that puts one entry of `early_files` where a Dockerfile's COPY would."""
    to, unpack = f"to={shlex.quote(copy.target)}", f"tar -xmf /kiln/copy-{index}.tar -C"
    if not copy.is_file or copy.target.endswith("/"):
        return f'{to}; mkdir -p "$to"; {unpack} "$to"'
    file = f'"$from"/{shlex.quote(next(iter(copy.tree.files)))}'
    start = f'{to} from=$(mktemp -d); mkdir -p "${{to%/*}}/"; {unpack} "$from"'
    return f'{start}; mv -f {file} "$to"; rmdir "$from"'


def write_step(
    step: BuildStep,
    folder: Path,
    installed: Sequence[Need] = (),
    secret_ids: Iterable[str] = (ALL_SECRETS,),
) -> Path:
    """`secret_ids` are the Bake secrets that the Dockerfile mounts for the step's `secrets`."""
    if step.script:
        script = (resources.DOCKER / step.script).read_bytes()
        files = {"step.py": script, "nonce": step.nonce.encode()}
        return write_job(folder, _SCRIPT_FILES, files)
    spec = {
        "name": step.name,
        "timeout": step.timeout,
        "output": step.output,
        "source": _source(MAIN_SOURCE, Extra(step.source, step.subdirectory)),
        "inputs": [_source(name, extra) for name, extra in step.extras.items()],
        "patches": [name for name, _ in step.patches],
        "unpatched": step.unpatched,
        "network": step.network,
        "strip": step.strip,
        "prefix": step.prefix,
        "prefixes": step.prefixes,
        "installed": [need.filename for need in installed],
        "has_verbatim": bool(step.verbatim or step.placeholders),
        "command": step.command,
        "env": step.env,
        "secrets": step.secrets,
        "memory_per_job": step.memory_per_job,
        "epoch": EPOCH,
        "cache_version": cache_versions.BUILD,
        "nonce": step.nonce,
        "shard": step.shard and asdict(step.shard),
        **repair.for_container(PLATFORMS[step.image.platform]),
    }
    patches = {f"{index}.patch": content for index, (_, content) in enumerate(step.patches)}
    text = json.dumps(spec, indent=2, sort_keys=True)
    # BuildKit finds a secret in the session of any target that depends on the step. So the mount
    # itself has to go: it is not enough that the step's own target lacks the secret.
    mount = "    --mount=type=secret,id={} \\\n".format
    dockerfile = (resources.DOCKER / "step.Dockerfile").read_text("utf-8")
    dockerfile = dockerfile.replace(mount(ALL_SECRETS), "".join(map(mount, secret_ids)))
    written = {"step.json": text, "step.Dockerfile": dockerfile}
    return write_job(folder, STEP_FILES, {**written, **patches})


def failure_tag(job: Path) -> str | None:
    """The tag under which docker/step.py prints this job's failure. Other scripts print none."""
    spec = job / "step.json"
    return sha256_file(spec)[:16] if spec.exists() else None


def _source(name: str, extra: Extra) -> dict[str, object]:
    return {
        "name": name,
        "archive": extra.source.filename if isinstance(extra.source, Download) else None,
        "subdirectory": extra.subdirectory,
        "named_in": extra.named_in,
    }


def write_stamp(stamp: Stamp, key: str, folder: Path) -> Path:
    """The job that stamps a wheel on plain Bake. It holds the modules of kiln that do so."""
    package = resources.PACKAGE
    code = [*package.glob("binaries/*.py"), *package.glob("wheels/*.py")]
    code += [package / name for name in ("errors.py", "files.py", "masking.py", "resources.py")]
    files: dict[str, str | bytes] = {f"kiln/{p.relative_to(package)}": p.read_bytes() for p in code}
    files["kiln/data/docker/masking.py"] = masking.FILE.read_text("utf-8")
    files["kiln/__init__.py"] = ""
    for top in map(tags.package_folder, ("abi3info", "auditwheel", "elftools")):
        for path in (*top.rglob("*.py"), *top.rglob("*.json")):
            files[str(path.relative_to(top.parent))] = path.read_bytes()
    if patchelf := repair.find_patchelf():
        files["patchelf"] = patchelf.read_bytes()
    return write_job(
        folder, ("stamp.Dockerfile",), files | {"stamp.json": json.dumps([asdict(stamp), key])}
    )


def write_need(folder: Path) -> Path:
    return write_job(folder, NEED_FILES, {"epoch": str(EPOCH)})


def write_probe(folder: Path) -> Path:
    """The job that measures the builder. It is never the same twice, so it is never cached."""
    return write_job(folder, ("capacity.py",), {"nonce": uuid.uuid4().hex})


def grant(
    task: Task,
    sccache: Mapping[str, str],
    *,
    whole_output: bool = False,
    key: str = "",
    warning: str = "",
) -> str:
    """The content of /run/secrets/kiln-grant: a step's settings that must be in no cache key."""
    jobs = None if task.measures else task.jobs
    granted = {"jobs": jobs, "sccache": sccache, "without_sccache": task.without_sccache}
    return json.dumps(granted | {"whole_output": whole_output, "key": key, "warning": warning})


def write_job(folder: Path, scripts: tuple[str, ...], files: Mapping[str, str | bytes]) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    folder.chmod(0o755)
    contents = {name: (resources.DOCKER / name).read_bytes() for name in scripts}
    for name, content in {**contents, **files}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(
            data := content.encode() if isinstance(content, str) else content
        )
        date_by_content(folder / name, hashlib.sha256(data).hexdigest())
        # Modes are in the builders' cache keys, and the umask is the user's.
        (folder / name).chmod(0o644)
    return folder
