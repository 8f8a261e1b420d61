"""Bake targets for images and steps, in the JSON form that extends bake/docker-bake.hcl."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kiln.builders import jobs, stages
from kiln.builders.protocol import Task
from kiln.files import sha256_json, write_private
from kiln.plan.steps import BuildStep, ImageRecipe
from kiln.settings import Settings

# A step's secrets reach Bake in this variable, as a JSON object, so that they never touch a disk.
SECRETS_VARIABLE = "KILN_SECRETS"
GRANT_VARIABLE = "KILN_GRANT"


class Template(str):
    """Text in which Bake is to expand ${...}. All other text is escaped."""


@dataclass
class Bakefile:
    # Where the contexts are written.
    folder: Path
    platform: str
    settings: Settings
    network: str
    prefix: str = ""
    targets: dict[str, dict[str, Any]] = field(default_factory=dict)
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

    def add(self, name: str, parent: str, **attributes: Any) -> str:
        """Add a target, and return what names it as another's context."""
        self.targets[self.name(name)] = {
            "inherits": [parent],
            "platforms": [self.platform],
            **attributes,
        }
        return self.link(name)

    def image(self, recipe: ImageRecipe) -> str:
        """Add a target for each layer. Images that start alike share theirs."""
        link, identity = f"docker-image://{recipe.base}", recipe.base
        for layer in recipe.layers:
            identity = sha256_json([identity, layer.inputs])[:12]
            context = jobs.write_layer(layer, self.folder / "layers" / identity)
            pins = [line.partition(" ")[0] for line in layer.requirements.splitlines()]
            cached = f'("{identity}-{self.platform.partition("/")[2]}")'
            link = self.add(
                f"layer--{identity}",
                "_layer",
                description=" ".join(["Installs", *layer.packages, *pins]),
                context=str(context),
                contexts={"parent": link},
                secret=self._secrets,
                **{f"cache-{way}": Template(f"${{cache_{way}{cached}}}") for way in ("from", "to")},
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
        **attributes: Any,
    ) -> str:
        """A `task` names the large wheels to install beneath the step.

        A `remote_cache` needs a network. docker/offline.py then keeps the build off it.
        """
        job = jobs.write_step(
            step, self.folder / "steps" / step.name, task.installs if task else ()
        )
        image = self._with_needs(step, task)
        secret = [{"type": "env", "id": "kiln-secrets", "env": SECRETS_VARIABLE}]
        # One id stands for one content in a whole graph, and the layers beneath have all settings.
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
        """Give a target's ssh mount an agent's socket."""
        self.targets[self.name(name)]["ssh"] = [{"id": mount, "paths": [str(socket)]}]
        self.sockets.append(socket)

    def inline(self, name: str, parent: str, lines: list[str], **attributes: Any) -> str:
        """Add a target whose Dockerfile is these lines."""
        (self.folder / "empty").mkdir(parents=True, exist_ok=True)
        dockerfile = {"context": str(self.folder / "empty"), "dockerfile-inline": "\n".join(lines)}
        return self.add(name, parent, **dockerfile | attributes)

    def join(self, name: str) -> None:
        """Keep only this target, with those that it builds on as its stages."""
        (empty := self.folder / "empty").mkdir(parents=True, exist_ok=True)
        self.targets = {self.name(name): stages.join(self.targets, self.name(name), empty)}

    def render(self) -> str:
        document = {"KILN_NETWORK": self.network, "group": self.groups, "target": self.targets}
        return json.dumps(_escaped({k: v for k, v in document.items() if v}), indent=2) + "\n"


def _escaped(value: Any) -> Any:
    if isinstance(value, dict):
        return {_escaped(key): _escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escaped(item) for item in value]
    if isinstance(value, str) and not isinstance(value, Template):
        return value.replace("${", "$${").replace("%{", "%%{")
    return value
