"""Small images for both platforms, staged in repositories of a test's own."""

import hashlib
import json
import ssl
import uuid
from dataclasses import dataclass
from pathlib import Path

import anyio
from indices import sha
from support import kiln, make_wheel

from kiln.errors import first_leaf
from kiln.execute import packing
from kiln.oci import attachments
from kiln.oci.catalogue import Catalogue
from kiln.oci.reference import Logins, Reference
from kiln.oci.registry import Registries
from kiln.release.channel import Channel
from kiln.release.images import promotion, staging
from kiln.release.images.layout import BuildOrigin, layouts
from kiln.stack.load import load

BOTH = ["linux/amd64", "linux/arm64"]
VARIANTS = {
    "cpu": {"toolchain": "debian-cpu", "platforms": BOTH},
    "cu130": {"toolchain": "debian-cuda", "gpu_archs": "9.0"},
}


def run(action, logins=lambda _: None):
    """Runs an async function on a registry client."""

    async def main():
        async with Registries(ssl.create_default_context, logins) as registries:
            return await action(registries)

    try:
        return anyio.run(main)
    except ExceptionGroup as group:
        raise first_leaf(group) from None


def small_image(work, platform, text, size=0):
    noise = hashlib.shake_128(text.encode()).digest(size)
    wheel = make_wheel(work / "noise-1.0-py3-none-any.whl", {"text": text, "noise": noise})
    return packing.as_image(packing.wheel_layers(wheel, "3.13", [], work), platform)


@dataclass
class Project:
    folder: Path
    staging: str
    public: str
    logins: Logins = lambda _: None

    @classmethod
    def create(cls, folder, registry, variants=("cpu", "cu130"), public=None, **release):
        name = uuid.uuid4().hex
        places = f"{registry}/{name}/ci", f"{public or registry}/{name}/engine"
        return cls.at(folder / name, *places, variants, **release)

    @classmethod
    def at(cls, folder, staging, public, variants, logins=lambda _: None, **release):
        project = cls(folder, staging, public, logins)
        release |= {"staging": project.staging, "repositories": [project.public]}
        stack = {"name": "demo", "default_variant": variants[0], "release": release}
        stack["variants"] = {name: VARIANTS[name] for name in variants}
        project.folder.mkdir()
        (project.folder / "kiln.yaml").write_text(json.dumps(stack))
        return project

    @property
    def layouts(self):
        return layouts(load(None, self.folder))

    def run(self, action):
        return run(action, self.logins)

    def kiln(self, *arguments, **options):
        return kiln(*arguments, cwd=self.folder, **options)

    def stage(self, number, version=None, skip=(), note="", size=0, receipt=None, like=None):
        """Every commit has the same base images, and its own runtime images or those of `like`."""

        async def action(registries):
            for layout in self.layouts:
                for platform in set(layout.platforms) - set(skip):
                    for kind, text in {"base": "", "runtime": f"{like or number}{note}"}.items():
                        text = f"{layout.variant} {platform} {text}"
                        image = small_image(self.folder, platform, text, size)
                        pushed = await registries.push(layout.staging, image, self.folder)
                        if receipt and kind == "runtime":
                            about = (
                                receipt.model_copy(update={"platform": platform}).text().encode()
                            )
                            await attachments.attach_file(registries, pushed, "receipt", about, {})
                        built = sha(number), version or f"1.0.dev{number}"
                        await staging.stage(registries, layout, pushed, kind, *built)

        self.run(action)
        return self

    def promote(self, number, version=None):
        channel, tags = (Channel.release, [f"v{version}"]) if version else (Channel.nightly, [])
        return self.run(
            lambda client: promotion.promote(
                Catalogue(client), self.layouts, channel, sha(number), tags
            )
        )

    def ship(self, number, version=None):
        return self.stage(number, version).promote(number, version)

    def tags(self, repository=None):
        repository = Reference.parse(repository or self.public)
        return set(self.run(lambda client: Catalogue(client).tags(repository)))

    def manifest(self, tag):
        return self.run(lambda client: client.fetch(Reference.parse(f"{self.public}:{tag}")))

    def shown(self, alias):
        """The versions that an alias stands for, over all variants, platforms and bases."""
        tags = [tag for tag in self.tags() if alias in tag and len(tag) < 40]
        return {str(BuildOrigin.of(self.manifest(tag)).version) for tag in tags}
