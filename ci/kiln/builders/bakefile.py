"""Bake targets for images and steps, in the JSON form that extends bake/docker-bake.hcl.

`Bakefile` collects the targets of one call. `render_graph` writes a whole plan as one graph, for
plain `docker buildx bake` to build without kiln.
"""

import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kiln import resources
from kiln.builders import jobs
from kiln.builders.protocol import Task
from kiln.files import sha256_json, write_private
from kiln.plan.steps import (
    MAIN_SOURCE,
    AssemblyStep,
    BuildStep,
    ImageRecipe,
    ImageStep,
    InstallLayer,
    Launch,
    Plan,
)
from kiln.settings import Settings
from kiln.sources.fetcher import Fetcher
from kiln.stack import variables
from kiln.stack.fields import PLATFORMS

_Target = dict[str, Any]

_LINK = "target:"
# Patterns can rename the stages, as kiln writes these Dockerfiles and they hold no user's text.
_REFERENCE = re.compile(r"(?m)(?:(?<=^FROM )|(?<= AS )|(?<=from=))[a-z]+\b")
_FROM = re.compile(r"(?m)^FROM \S+(?: AS (\S+))?$")
# The start of a RUN's command in JSON form, and a whole RUN in shell form.
_EXEC_RUN, _SHELL_RUN = re.compile(r'(?m)^ +\[(?=")'), re.compile(r"(?m)^RUN .*[^]\\\n]$")
# BuildKit describes its records by their stage, context or command, which all have this mark.
PROJECT_MARK = re.compile(r"(?:^local source for |^\[| -u | # )kiln\.([a-z0-9_.-]+?)--")

# A step's secrets reach Bake in this variable, as a JSON object, so that they never touch a disk.
SECRETS_VARIABLE = "KILN_SECRETS"
GRANT_VARIABLE = "KILN_GRANT"
_IN_ONE_OBJECT = {jobs.ALL_SECRETS: SECRETS_VARIABLE}


class _Template(str):
    """Text in which Bake is to expand ${...}. All other text is escaped."""


@dataclass
class Bakefile:
    """The targets of one Bake file. Their contexts are written to `folder` as they are added."""

    folder: Path
    platform: str
    settings: Settings
    network: str
    prefix: str = ""
    targets: dict[str, _Target] = field(default_factory=dict)
    groups: dict[str, dict[str, Any]] = field(default_factory=dict)
    sockets: list[Path] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._secrets = self._as_secrets(self.settings.mounts())

    def _as_secrets(self, files: Mapping[str, str]) -> list[dict[str, str]]:
        paths = {name: self.folder / "settings" / name for name in files}
        for name, path in paths.items():
            write_private(path, files[name].encode())
        return [{"type": "file", "id": name, "src": str(path)} for name, path in paths.items()]

    def name(self, step: str) -> str:
        return (self.prefix + step).replace(".", "__")

    def link(self, step: str) -> str:
        return f"target:{self.name(step)}"

    def job_of(self, step: BuildStep) -> Path:
        return self.folder / "steps" / step.name

    def add(self, name: str, parent: str, **attributes: Any) -> str:
        """Add a target, and return the link by which other targets use it as a context."""
        self.targets[self.name(name)] = {
            "inherits": [parent],
            "platforms": [self.platform],
            **attributes,
        }
        return self.link(name)

    def image(self, recipe: ImageRecipe) -> str:
        """Add a target for each layer. Images with the same first layers share those targets."""
        link, identity = f"docker-image://{recipe.base}", recipe.base
        if recipe.held:
            if not (layout := self.folder / "base").exists():
                recipe.held.write_layout(layout)
            link = f"oci-layout://{layout}@{recipe.held.digest}"
        return self.layers(link, identity, recipe.layers)

    def layers(self, link: str, identity: str, layers: Sequence[InstallLayer]) -> str:
        """Add a target for each of these layers on `link`, which `identity` names."""
        for layer in layers:
            identity = sha256_json([identity, layer.inputs])[:12]
            # BuildKit may reuse a RUN from any parent with the same files, with that parent's
            # layers. So each layer's files name the layers beneath it.
            folder = self.folder / "layers" / identity
            context = jobs.write_layer(layer, folder, identity)
            pins = [line.partition(" ")[0] for line in layer.requirements.splitlines()]
            cached = f'("{identity}-{self.platform.partition("/")[2]}")'
            link = self.add(
                f"layer--{identity}",
                "_layer",
                description=" ".join(["Installs", *layer.packages, *pins]),
                context=str(context),
                contexts={"parent": link},
                secret=self._secrets,
                **{
                    f"cache-{way}": _Template(f"${{cache_{way}{cached}}}") for way in ("from", "to")
                },
            )
        return link

    def _with_needs(self, step: BuildStep, task: Task | None) -> str:
        link = self.image(step.image)
        for need in task.installs if task else ():
            assert task is not None
            contexts = {"toolchain": self.image(step.toolchain), "parent": link}
            # BuildKit keeps a context under its name and its main context's, and takes a file of
            # the same size and time for unchanged. So both names hold the wheel's hash.
            name = f"need--{need.step}--{need.sha256[:16]}"
            contexts["need"] = str(task.large_needs / need.step)
            context = str(jobs.write_need(self.folder / name))
            link = self.add(name, "_need", context=context, contexts=contexts)
        return link

    def step(
        self,
        step: BuildStep,
        source: Path,
        needs: str,
        suffix: str = "",
        task: Task | None = None,
        remote_cache: bool = False,
        secrets: Mapping[str, str] = _IN_ONE_OBJECT,
        **attributes: Any,
    ) -> str:
        """Add a step's target. `task` names the large wheels to install beneath it.

        With a `remote_cache` the container has a network, and docker/offline.py keeps the build
        off it. `secrets` maps the ids of the step's secrets to the variables that Bake reads.
        """
        job = jobs.write_step(step, self.job_of(step), task.installs if task else (), secrets)
        image = self._with_needs(step, task)
        secret = [{"type": "env", "id": name, "env": env} for name, env in secrets.items()]
        # A secret's id has one content in a whole graph, and the layers use kiln-settings.
        own = "kiln-online" if step.network else "kiln-offline"
        mounts = self.settings.for_commands(online=step.network).mounts()
        ids = {"kiln-settings": own, "kiln-ca": "kiln-ca"}
        settings = self._as_secrets({ids[name]: mounts[name] for name in ids if name in mounts})
        if not (step.network or remote_cache):
            attributes["network"] = "none"
        return self.add(
            step.name + suffix,
            "_step",
            description=f"{step.source} at {step.source.pin}",
            context=str(job),
            contexts={"toolchain": image, "source": str(source), "needs": needs},
            secret=settings + (secret if step.secrets else []),
            **{"args": {"CACHE": step.cache, "SETTINGS": own}, **attributes},
        )

    def forward(self, name: str, mount: str, socket: Path) -> None:
        """Connect a target's ssh mount to an agent's socket."""
        self.targets[self.name(name)]["ssh"] = [{"id": mount, "paths": [str(socket)]}]
        self.sockets.append(socket)

    def inline(self, name: str, parent: str, lines: list[str], **attributes: Any) -> str:
        """Add a target whose Dockerfile is these lines."""
        (self.folder / "empty").mkdir(parents=True, exist_ok=True)
        dockerfile = {"context": str(self.folder / "empty"), "dockerfile-inline": "\n".join(lines)}
        return self.add(name, parent, **dockerfile | attributes)

    def join(self, name: str, project: str = "") -> None:
        """Keep only this target, with those that it builds on as its stages."""
        (empty := self.folder / "empty").mkdir(parents=True, exist_ok=True)
        joined = _join_stages(_Stages(self.targets, project), self.name(name), empty)
        self.targets = {self.name(name): joined}

    def render(self) -> str:
        document = {"KILN_NETWORK": self.network, "group": self.groups, "target": self.targets}
        return json.dumps(_escaped({k: v for k, v in document.items() if v}), indent=2) + "\n"


async def render_graph(plan: Plan, fetcher: Fetcher, folder: Path, network: str) -> str:
    """Write a snapshot of the sources to `folder`, and return the graph that builds from it."""
    shutil.rmtree(folder, ignore_errors=True)
    bake = Bakefile(folder, plan.platform, fetcher.settings, network, prefix=f"{plan.variant}-")
    for step in plan.steps.values():
        if isinstance(step, ImageStep):
            contexts = {"parent": bake.image(step.image)}
            bake.inline(
                step.name, "_image", ["FROM parent"], contexts=contexts, tags=_tags(plan, step.name)
            )
        elif isinstance(step, BuildStep):
            source = folder / "sources" / step.name
            await fetcher.fetch_all(step.sources, source)
            _add_step(bake, plan, step, source)
        else:
            _add_image(bake, plan, step)

    wheels = [step.name for step in plan.build_steps if step.is_public]
    outputs = ["base", "runtime", "check"]
    if wheels:
        output = [_Template(f"type=local,dest=${{KILN_OUT}}/{plan.variant}")]
        _gather(bake, "wheels", dict.fromkeys(wheels, ("/wheels", "/wheels")), output=output)
        outputs.insert(0, "wheels")
    _add_check(bake, plan)
    bake.groups[bake.name("").removesuffix("-")] = {"targets": [*map(bake.name, outputs)]}
    bake.groups["default"] = {"targets": list(bake.groups)}
    return bake.render()


def _tags(plan: Plan, step: str) -> list[str]:
    return [_Template(f"${{KILN_REGISTRY}}/{plan.stack}:{plan.tag(step)}")]


def _gather(
    bake: Bakefile, name: str, copies: dict[str, tuple[str, str]], **attributes: object
) -> str:
    """Add a target that copies a folder out of each of some steps."""
    lines = [f"COPY --from=step{i} {' '.join(paths)}" for i, paths in enumerate(copies.values())]
    contexts = {f"step{i}": bake.link(step) for i, step in enumerate(copies)}
    return bake.inline(name, "_common", ["FROM scratch", *lines], contexts=contexts, **attributes)


def _add_step(bake: Bakefile, plan: Plan, step: BuildStep, source: Path) -> None:
    if step.prebuilt:
        description = f"{step.source} at {step.source.pin}"
        lines = ["FROM scratch", "COPY . /wheels/"]
        bake.inline(
            step.name, "_common", lines, context=str(source / MAIN_SOURCE), description=description
        )
        return
    empty = str(bake.folder / "empty")
    seen = step.for_container.dependencies
    outputs = {each.name: each.output for each in plan.build_steps if each.name in seen}
    copies = {name: (f"/{output}", f"/{name}/{output}") for name, output in outputs.items()}
    needs = _gather(bake, f"{step.name}--needs", copies) if copies else empty
    secrets = _secrets(plan, step)
    if step.stamp is None:
        bake.step(step, source, needs, secrets=secrets)
        return
    pinned = {name: ("/wheels", f"/{name}/wheels") for name in step.pinned}
    pinned |= {"kernels": ("/", "/kernels")} if "kernels" in step.dependencies else {}
    contexts = {
        "toolchain": bake.link("toolchain"),
        "built": bake.step(step, source, needs, suffix="--built", secrets=secrets),
        "pinned": _gather(bake, f"{step.name}--pins", pinned) if pinned else empty,
    }
    context = jobs.write_stamp(step.stamp, step.content_key, bake.folder / "stamps" / step.name)
    description = f"{step.source} at {step.source.pin}"
    bake.add(step.name, "_stamp", context=str(context), contexts=contexts, description=description)


def _secrets(plan: Plan, step: BuildStep) -> dict[str, str]:
    """Each secret comes from the variable of its name, so that a step gets only its own.

    Bake cannot split the JSON object. Only a step that names all of the plan's secrets mounts it.
    """
    own = {jobs.ONE_SECRET.format(name): name for name in step.secrets}
    has_all = all(set(other.secrets) <= set(step.secrets) for other in plan.build_steps)
    return own | (_IN_ONE_OBJECT if has_all else {})


def _add_image(bake: Bakefile, plan: Plan, step: AssemblyStep) -> None:
    context = jobs.write_job(bake.folder / "wheel", ("wheel.Dockerfile",), {})
    parent = system = bake.link("system")
    for name in step.wheels:
        contexts = {"system": system, "parent": parent, "step": bake.link(name)}
        kind = "prefix" if name in step.prefixes else "wheel"
        parent = bake.add(
            f"{name}--layer", "_wheel", context=str(context), contexts=contexts, target=kind
        )
    lines = ["FROM parent", *(variables.instruction(*pair) for pair in step.env)]
    for prefix in step.prefixes.values():
        # The graph is printed before a prefix is built, so it lists every usual folder.
        triplet = f"lib/{PLATFORMS[plan.platform]}-linux-gnu"
        programs = ":".join(f"{prefix}/{each}" for each in ("bin", "sbin", "libexec"))
        libraries = ":".join(f"{prefix}/{each}" for each in ("lib", triplet, "lib64"))
        libraries += "${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
        lines.append(f"ENV PATH=$PATH:{programs} LD_LIBRARY_PATH={libraries}")
    if step.entrypoint:
        lines.append(f"ENTRYPOINT {json.dumps(step.entrypoint)}")
    args: dict[str, str] = {}
    contexts = {"parent": parent}
    for index, copy in enumerate(step.copies):
        copy.tree.copy_to(folder := bake.folder / "files" / step.name / str(index))
        # As in a fresh checkout, so that ninja and make in the image take them for new.
        for path in folder.rglob("*"):
            os.utime(path, follow_symlinks=False)
        contexts[f"files{index}"], args[f"KILN_TO_{index}"] = str(folder), copy.target
        lines.append(f"ARG KILN_TO_{index}")
        paths = json.dumps(["*" if copy.is_file else ".", f"$KILN_TO_{index}"])
        lines.append(f"COPY --from=files{index} {paths}")
    if step.launch.workdir:
        args["KILN_WORKDIR"] = step.launch.workdir
        lines += ["ARG KILN_WORKDIR", "WORKDIR $KILN_WORKDIR"]
    if step.after_wheels:
        below = bake.inline(f"{step.name}--files", "_common", lines, contexts=contexts, args=args)
        contexts = {"parent": bake.layers(below, step.key, [step.after_wheels])}
        lines, args = ["FROM parent"], {}
    for index, volume in enumerate(step.launch.volumes):
        args[f"KILN_VOLUME_{index}"] = volume
        lines += [f"ARG KILN_VOLUME_{index}", f'VOLUME ["$KILN_VOLUME_{index}"]']
    bake.inline(
        step.name,
        "_image",
        [*lines, *_launch(step.launch)],
        contexts=contexts,
        args=args,
        labels=step.labels,
        tags=_tags(plan, step.name),
    )


def _launch(launch: Launch) -> Iterator[str]:
    if launch.cmd:
        yield f"CMD {json.dumps(launch.cmd)}"
    if launch.user:
        yield f"USER {launch.user}"
    if launch.ports:
        yield f"EXPOSE {' '.join(launch.ports)}"
    if launch.stop_signal:
        yield f"STOPSIGNAL {launch.stop_signal}"
    if check := launch.healthcheck:
        kind, *words = check.command
        times = {"interval": check.interval, "timeout": check.timeout}
        times["start-period"] = check.start_period
        options = [f"--{name}={seconds}s" for name, seconds in times.items() if seconds]
        options += [f"--retries={check.retries}"] if check.retries else []
        command = json.dumps(["/bin/sh", "-c", *words] if kind == "CMD-SHELL" else words)
        yield " ".join(["HEALTHCHECK", *([kind] if kind == "NONE" else [*options, "CMD", command])])


def _add_check(bake: Bakefile, plan: Plan) -> None:
    runtime = plan.steps["runtime"]
    assert isinstance(runtime, AssemblyStep)
    contexts, lines = {"runtime": bake.link("runtime")}, ["FROM runtime"]
    if modules := [f"--module={name}" for listed in runtime.imports.values() for name in listed]:
        command = json.dumps(["python", "/kiln/probe.py", *modules])
        lines.append(f"RUN --network=none --mount=target=/kiln {command}")
    if "engine" in plan.steps and "engine" not in runtime.imports:
        contexts["engine"] = bake.link("engine")
        mounts = "--mount=target=/kiln --mount=from=engine,target=/in"
        lines.append(f"RUN --network=none {mounts} python /kiln/probe.py /in/wheels/*.whl")
    if runtime.check:
        lines.append(f"RUN --network=none {json.dumps(runtime.check)}")
    context = jobs.write_job(bake.folder / "check", resources.PROBE_FILES, {})
    bake.inline("check", "_common", lines, context=str(context), contexts=contexts)


def _escaped(value: Any) -> Any:
    if isinstance(value, dict):
        return {_escaped(key): _escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escaped(item) for item in value]
    if isinstance(value, str) and not isinstance(value, _Template):
        return value.replace("${", "$${").replace("%{", "%%{")
    return value


def _join_stages(joined: "_Stages", name: str, empty: Path) -> _Target:
    """One target that has `name` and the targets beneath it as stages, with the same cache keys.

    Buildx gives each linked target its own solve and session. A target fails if it still reads
    through the session of one that has ended, and each checks the layers beneath it again.
    """
    last = joined.add(name)
    target = joined.targets[name]
    wanted = f"{joined.label(name)}--{target['target']}" if "target" in target else last
    return {key: target[key] for key in ("platforms", "output", "args", "ssh") if key in target} | {
        "inherits": ["_common"],
        # BuildKit knows an earlier copy of a context by its name and this folder's.
        "context": str(empty),
        "contexts": joined.contexts,
        "dockerfile-inline": "\n".join(joined.dockerfiles),
        "secret": list(joined.secrets.values()),
        "target": wanted,
    }


@dataclass
class _Stages:
    targets: dict[str, _Target]
    project: str
    dockerfiles: list[str] = field(default_factory=list)
    contexts: dict[str, str] = field(default_factory=dict)
    secrets: dict[str, dict[str, str]] = field(default_factory=dict)
    last_stages: dict[str, str] = field(default_factory=dict)

    def add(self, name: str) -> str:
        """Add a target's stages after those that they need, and return the name of its last."""
        if name in self.last_stages:
            return self.last_stages[name]
        target, label = self.targets[name], self.label(name)
        names = {"scratch": "scratch"}
        for key, source in {"job": target["context"], **target["contexts"]}.items():
            if source.startswith(_LINK):
                names[key] = self.add(source.removeprefix(_LINK))
            else:
                self.contexts[f"{label}--{key}"] = source
        text = _dockerfile(target).replace("--mount=target=", "--mount=from=job,target=")
        text = _REFERENCE.sub(lambda found: names.get(found[0], f"{label}--{found[0]}"), text)
        if target.get("network") == "none":
            text = re.sub(r"(?m)^RUN (?!--network)", "RUN --network=none ", text)
        # An image's layers are the same for every project, so their commands get no mark.
        if self.project and target["inherits"] != ["_layer"]:
            text = _EXEC_RUN.sub(rf'\g<0>"env", "-u", "{self.label("")}", ', text)
            text = _SHELL_RUN.sub(rf"\g<0> # {self.label('')}", text)
        *_, last = _FROM.finditer(text)
        if not last[1]:
            text = f"{text[: last.end()]} AS {label}{text[last.end() :]}"
        self.dockerfiles.append(text)
        self.secrets |= {secret["id"]: secret for secret in target.get("secret", ())}
        return self.last_stages.setdefault(name, last[1] or label)

    def label(self, name: str) -> str:
        """A step's name can start with a digit, and a stage's cannot."""
        return f"kiln.{self.project}--{name}" if self.project else f"kiln-{name}"


def _dockerfile(target: _Target) -> str:
    (kind,) = target["inherits"]
    path = Path(target["context"], f"{kind.removeprefix('_')}.Dockerfile")
    return target.get("dockerfile-inline") or path.read_text("utf-8")
