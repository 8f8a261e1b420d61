"""Joins a Bake target and those that it builds on, as the stages of one Dockerfile.

Buildx gives each linked target a solve and a session of its own. A target fails if it is still
reading through the session of one that has ended. Each also checks the layers beneath it again.
"""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Target = dict[str, Any]

_LINK = "target:"
# Kiln writes all of these Dockerfiles, and none of them holds a user's text.
_REFERENCE = re.compile(r"(?m)(?:(?<=^FROM )|(?<= AS )|(?<=from=))[a-z]+\b")
_FROM = re.compile(r"(?m)^FROM \S+(?: AS (\S+))?$")


def join(targets: dict[str, Target], name: str, empty: Path) -> Target:
    """One target that builds what `name` does, with the same cache keys."""
    joined = _Stages(targets)
    last = joined.add(name)
    target = targets[name]
    wanted = f"{_label(name)}--{target['target']}" if "target" in target else last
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
    targets: dict[str, Target]
    dockerfiles: list[str] = field(default_factory=list)
    contexts: dict[str, str] = field(default_factory=dict)
    secrets: dict[str, dict[str, str]] = field(default_factory=dict)
    last_stages: dict[str, str] = field(default_factory=dict)

    def add(self, name: str) -> str:
        """Add a target's stages after those that they need, and return the name of its last."""
        if name in self.last_stages:
            return self.last_stages[name]
        target, label = self.targets[name], _label(name)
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
        *_, last = _FROM.finditer(text)
        if not last[1]:
            text = f"{text[: last.end()]} AS {label}{text[last.end() :]}"
        self.dockerfiles.append(text)
        self.secrets |= {secret["id"]: secret for secret in target.get("secret", ())}
        return self.last_stages.setdefault(name, last[1] or label)


def _dockerfile(target: Target) -> str:
    (kind,) = target["inherits"]
    path = Path(target["context"], f"{kind.removeprefix('_')}.Dockerfile")
    return target.get("dockerfile-inline") or path.read_text("utf-8")


def _label(name: str) -> str:
    """A step's name can start with a digit, and a stage's cannot."""
    return f"kiln-{name}"
