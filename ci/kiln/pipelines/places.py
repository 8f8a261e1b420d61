"""Where a job reads and writes. What a pull request writes, no release reads."""

import os
from dataclasses import dataclass
from pathlib import Path

from kiln.errors import InputError
from kiln.files import sha256_json
from kiln.host.stores import default_store
from kiln.oci.reference import Reference
from kiln.pipelines.jobs import Target
from kiln.pipelines.run import Run
from kiln.stack.loaded import LoadedStack
from kiln.stack.soundness import TEST

_UNTRUSTED = "pull-requests"


@dataclass(frozen=True)
class Places:
    store: str | None = None
    read_store: str | None = None
    image_store: str | None = None
    read_image_store: str | None = None
    sccache: str | None = None
    layer_cache: str | None = None

    @classmethod
    def of(cls, run: Run, loaded: LoadedStack) -> "Places":
        ci, env = loaded.stack.ci, os.environ
        store = run.store or ci.store or env.get("KILN_STORE")
        images = run.image_store or ci.image_store or env.get("KILN_IMAGE_STORE")
        sccache = ci.sccache or env.get("KILN_SCCACHE")
        layers = ci.layer_cache or env.get("KILN_LAYER_CACHE")
        if store and "://" not in store and not Path(store).is_absolute():
            raise InputError(
                f"the store {store} would lie in each job's own workspace",
                "Name an S3 address, or the absolute path of a folder that all runners share.",
            )
        own = ci.pull_requests
        mains = {"store": store, "image_store": images, "sccache": sccache}
        for key, main in mains.items():
            if main and _plain(getattr(own, key) or "") == _plain(main):
                raise loaded.root.find("ci", "pull_requests", key).error(
                    f"pull requests would write to {main}, which releases read",
                    "Name another place, or leave this key out.",
                )
        if not run.is_trusted:
            store = store or default_store()
            return cls(
                own.store or _below(store, _UNTRUSTED),
                store,
                own.image_store or (images and f"{images}-{_UNTRUSTED}"),
                images,
                own.sccache or (sccache and _below(sccache, _UNTRUSTED)),
                layers,
            )
        if run.inputs.force:
            if not store:
                raise InputError("a forced rebuild needs a shared store", "Set ci.store.")
            return cls(_below(store, f"forced/{run.mark}"), image_store=images)
        return cls(store, None, images, None, sccache, layers)

    @property
    def arguments(self) -> list[str]:
        return [
            f"--{name.replace('_', '-')}={value}" for name, value in vars(self).items() if value
        ]

    def test_image(self, run: Run, target: Target) -> Reference | None:
        """What `kiln build --target test --push` is told. It adds `-test` to the tag."""
        if not (self.image_store and TEST in target.plan.steps):
            return None
        # One commit has others, for another stack, version or GPU list, and for a forced rebuild.
        content = sha256_json([target.plan.steps[TEST].key, run.inputs.force and run.mark])
        tag = "--".join([run.commit, *target.words, content[:12]])
        return Reference.of_repository(self.image_store, "--image-store").tagged(tag)


def _plain(address: str) -> str:
    place, _, options = address.partition("?")
    return f"{os.path.normpath(place)}?{options}"


def _below(address: str, folder: str) -> str:
    if "://" not in address:
        return str(Path(address, folder))
    place, mark, options = address.partition("?")
    return f"{place.rstrip('/')}/{folder}{mark}{options}"
