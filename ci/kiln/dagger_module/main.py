"""The module's main object: a function for each command, and the machine's settings."""

import json
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import dagger
from dagger import Doc, Ignore, check, function, generate, object_type, up

from kiln.commands import options
from kiln.dagger_module.build import Build, Commit, Staging
from kiln.dagger_module.hints import CALL, reporting
from kiln.dagger_module.inputs import (
    NOT_INDEX,
    NOT_SOURCE,
    SCRATCH,
    SOURCE,
    Caches,
    KeyPassword,
    ModuleInputs,
    Signing,
    doc_of,
    engine_file,
    uncached,
)
from kiln.errors import InputError, KilnError
from kiln.resources import DEFAULT_STACK
from kiln.tasks import in_thread

if TYPE_CHECKING:
    from kiln.dagger_module.environment import ModuleEnvironment
    from kiln.release.channel import Channel

# Dagger fails to apply Ignore to a default of null. It is not told of a default that is no JSON,
# such as this one or a dataclass's factory.
_OMITTED: Any = object()
_IN_S3 = "Write it as s3://BUCKET/PREFIX"

Source = Annotated[
    dagger.Directory | None,
    Doc("The project's folder, with the stack and its sources. By default the current folder"),
    Ignore(NOT_SOURCE),
]
Stack = Annotated[str, Doc("A stack file inside the source, or the name of a shipped stack")]
GpuArchs = Annotated[str | None, doc_of("gpu_archs")]
Platform = Annotated[str | None, doc_of(options.Platform)]
Secrets = Annotated[
    dagger.Secret | None,
    Doc("Build secrets as NAME=value lines. A step gets those that its `secrets` lists"),
]
Use = Annotated[list[str] | None, doc_of(options.Use)]
BuildArgs = Annotated[list[str] | None, Doc("Values for the stack's `args`, each as NAME=VALUE")]
Update = Annotated[list[str] | None, Doc("Python packages, steps, images or archives to update")]
ImagePlatform = Annotated[str | None, Doc("The platform to take from a multi-arch image")]
Engine = Annotated[str, Doc("The project that users install, by default the receipt's engine")]
Repositories = Annotated[
    list[str] | None, Doc("The public repositories, by default the stack's release.repositories")
]
Variant = Annotated[str, Doc("The name of a variant in the stack, by default its first")]
Variants = Annotated[list[str] | None, Doc("The variants to handle, by default all")]
GitTag = Annotated[
    str, Doc("The release's git tag, as `git describe --tags --exact-match` prints it")
]
AllowDroppedKernels = Annotated[bool, Doc("Release even if a GPU has fewer kernels than last time")]
DryRun = Annotated[bool, Doc("Say what would be written, and write nothing")]


@object_type
@dataclass(kw_only=True)
class Kiln:
    """Builds and releases a stack. The constructor's arguments name caches, mirrors and logins."""

    ca_bundle: Annotated[
        dagger.File | None, Doc("The CA certificates of your mirrors, as a PEM file")
    ] = None
    mirrors: Annotated[
        dagger.Secret | None,
        Doc(
            "Mirror and proxy settings as NAME=value lines, such as PIP_INDEX_URL, "
            "KILN_DEBIAN_MIRROR and https_proxy"
        ),
    ] = None
    image_overrides: Annotated[
        str, Doc("Images to use instead of others, as space-separated IMAGE=REFERENCE pairs")
    ] = ""
    registry: Annotated[
        dagger.Service | None,
        Doc("A registry on your machine, such as tcp://localhost:5000"),
    ] = None
    logins: Annotated[
        dagger.Secret | None, Doc("Registry logins, as REGISTRY=USER:PASSWORD lines")
    ] = None
    store: Annotated[str, doc_of("store", _IN_S3)] = ""
    read_store: Annotated[list[str] | None, doc_of("read_stores", _IN_S3)] = None
    image_store: Annotated[str, doc_of("image_store")] = ""
    read_image_store: Annotated[list[str] | None, doc_of("read_image_stores")] = None
    sccache: Annotated[str, doc_of("sccache", _IN_S3)] = ""
    aws: Annotated[
        dagger.Secret | None, Doc("AWS credentials as NAME=value lines, such as AWS_ACCESS_KEY_ID")
    ] = None
    storage: Annotated[
        dagger.Service | None,
        Doc("An S3 server on your machine, such as tcp://localhost:8333"),
    ] = None
    git_dir: Annotated[
        dagger.Directory | None,
        Doc("For a source that is a linked worktree: what `git rev-parse --git-common-dir` prints"),
        Ignore(NOT_INDEX),
    ] = field(default_factory=lambda: None)
    # Dagger 1.0 has no other way to the caller's folder: there, a default path is the module's own.
    ws: Annotated[dagger.Workspace | None, Doc("The caller's workspace, which Dagger passes")] = (
        field(default_factory=lambda: None)
    )

    @uncached
    async def init(
        self,
        source: Source = _OMITTED,
        variants: Annotated[
            list[str] | None, Doc("Any of rocm, cuda and cpu. By default the sources decide")
        ] = None,
        gpu_archs: Annotated[
            str | None, Doc('The GPU architectures to build for, such as "gfx942 9.0"')
        ] = None,
        pythons: Annotated[
            str, Doc('Build manylinux wheels for these Pythons, such as "3.12 3.13"')
        ] = "",
    ) -> dagger.Changeset:
        """Write a kiln.yaml for the Python project in this folder"""
        from kiln.commands.init import write_stack
        from kiln.init.draft import SCHEMA

        async with _opened(self._inputs(source, DEFAULT_STACK)) as env:
            env.require_files()
            file, chosen = await in_thread(write_stack, env, variants or (), gpu_archs, pythons)
            commands = [CALL.lock(), CALL.call(*CALL.build_function(chosen[0]))]
            said = f"Check the GPUs in {file.name}, and then:"
            env.say(CALL.completed("\n  ".join([said, *commands])))
            return await env.changeset(file, *sorted((SOURCE / SCHEMA).parent.iterdir()))

    @uncached
    async def plan(
        self,
        variant: Variant = "",
        source: Source = _OMITTED,
        stack: Stack = DEFAULT_STACK,
        gpu_archs: GpuArchs = None,
        platform: Platform = None,
        use: Use = None,
        build_args: BuildArgs = None,
    ) -> str:
        """Show a variant's steps, and why each would run. Nothing is built"""
        build: Build = self.build(
            variant, source, stack, gpu_archs, platform, None, use, build_args
        )
        return await build.plan()

    @function
    def build_rocm(
        self,
        source: Source = _OMITTED,
        stack: Stack = DEFAULT_STACK,
        gpu_archs: GpuArchs = None,
        platform: Platform = None,
        secrets: Secrets = None,
        use: Use = None,
        build_args: BuildArgs = None,
    ) -> Build:
        """Build the rocm variant, for AMD's GPUs"""
        return self.build("rocm", source, stack, gpu_archs, platform, secrets, use, build_args)

    @function
    def build_cuda(
        self,
        source: Source = _OMITTED,
        stack: Stack = DEFAULT_STACK,
        gpu_archs: GpuArchs = None,
        platform: Platform = None,
        secrets: Secrets = None,
        use: Use = None,
        build_args: BuildArgs = None,
    ) -> Build:
        """Build the cuda variant, for NVIDIA's GPUs"""
        return self.build("cuda", source, stack, gpu_archs, platform, secrets, use, build_args)

    @function
    def build_cpu(
        self,
        source: Source = _OMITTED,
        stack: Stack = DEFAULT_STACK,
        gpu_archs: GpuArchs = None,
        platform: Platform = None,
        secrets: Secrets = None,
        use: Use = None,
        build_args: BuildArgs = None,
    ) -> Build:
        """Build the cpu variant"""
        return self.build("cpu", source, stack, gpu_archs, platform, secrets, use, build_args)

    @function
    def build(
        self,
        variant: Annotated[str, Doc("The name of a variant in the stack")],
        source: Source = _OMITTED,
        stack: Stack = DEFAULT_STACK,
        gpu_archs: GpuArchs = None,
        platform: Platform = None,
        secrets: Secrets = None,
        use: Use = None,
        build_args: BuildArgs = None,
    ) -> Build:
        """Build any variant of a stack"""
        inputs = self._inputs(source, stack, secrets, use, build_args)
        return Build(inputs=inputs, variant=variant, gpu_archs=gpu_archs, platform=platform)

    @uncached
    async def lock(
        self,
        source: Source = _OMITTED,
        stack: Stack = DEFAULT_STACK,
        use: Use = None,
        update: Update = None,
        build_args: BuildArgs = None,
    ) -> dagger.File:
        """Return the stack's lock file, with the pins that calls have used, and any others"""
        async with _opened(self._inputs(source, stack, None, use, build_args)) as env:
            return engine_file(await _locked(env, update))

    # `lock` cannot return this, as `export --path kiln.lock` would make a folder of that name.
    @uncached
    @generate
    async def write_lock(
        self,
        source: Source = _OMITTED,
        stack: Stack = DEFAULT_STACK,
        use: Use = None,
        update: Update = None,
        build_args: BuildArgs = None,
    ) -> dagger.Changeset:
        """Write what `lock` returns to the stack's lock file"""
        async with _opened(self._inputs(source, stack, None, use, build_args)) as env:
            return await env.changeset(await _locked(env, update))

    @uncached
    @check
    async def check_lock(self, source: Source = _OMITTED, stack: Stack = DEFAULT_STACK) -> str:
        """Fail if the committed lock lacks a pin, or if something that it pins has moved"""
        from kiln.commands import lock
        from kiln.dagger_module.spans import quietly

        async with _opened(self._inputs(source, stack)) as env:
            loaded = env.load_stack()
            with quietly("compare the lock"):
                found = await lock.find_drift(env, loaded)
            lock.refuse_drift(loaded, found)
        return "The lock is complete, and nothing has moved."

    @uncached
    @check
    async def check_gates(
        self,
        source: Source = _OMITTED,
        stack: Stack = DEFAULT_STACK,
        variant: Variant = "",
        secrets: Secrets = None,
    ) -> str:
        """Build a variant from the committed lock, and fail if a gate or the image check does"""
        build: Build = self.build(variant, source, stack, secrets=secrets)
        return await replace(build, is_locked=True).summary()

    @uncached
    @check
    async def check_tests(
        self,
        source: Source = _OMITTED,
        stack: Stack = DEFAULT_STACK,
        variant: Variant = "",
        secrets: Secrets = None,
    ) -> str:
        """Build a variant from the committed lock, and run its test areas that need no GPU"""
        build: Build = self.build(variant, source, stack, secrets=secrets)
        return await replace(build, is_locked=True).test()

    @uncached
    @up
    async def serve(
        self,
        source: Source = _OMITTED,
        stack: Stack = DEFAULT_STACK,
        variant: Variant = "",
        secrets: Secrets = None,
    ) -> dagger.Service:
        """Build a variant, and run its image as a service on the stack's ports"""
        build: Build = self.build(variant, source, stack, secrets=secrets)
        return await build.service()

    @uncached
    async def publish_wheels(
        self,
        dist: Annotated[dagger.Directory, Doc("A build's output: wheels/ and receipt.json")],
        to: Annotated[str, Doc("The index to publish to, as s3://BUCKET/PREFIX")],
        commit: Commit,
        source: Source = _OMITTED,
        channel: Annotated[str, Doc("A channel to move to these wheels: nightly or release")] = "",
        tag: GitTag = "",
        variant: Annotated[str, Doc("The wheels' variant, by default the receipt's")] = "",
        url: Annotated[str, Doc("The index's public address, if it is not the bucket's")] = "",
        rehearse: Annotated[bool, Doc("Test the install command with pip and uv")] = True,
        dry_run: DryRun = False,
        allow_older: Annotated[bool, Doc("Publish a nightly that sorts below the release")] = False,
        allow_dropped_kernels: AllowDroppedKernels = False,
        stack: Stack = DEFAULT_STACK,
        engine: Engine = "",
    ) -> str:
        """Add wheels to a static index, and return the command that installs them"""
        from kiln.commands import release
        from kiln.dagger_module.checkouts import export_tree
        from kiln.release.index.publish import PublishOptions
        from kiln.release.kernel_loss import AllowedKernelLoss

        async with _opened(self._inputs(source, stack)) as env:
            wanted = PublishOptions(
                variant,
                commit,
                _channel(channel) if channel else None,
                url=url,
                dry_run=dry_run,
                allow_older=allow_older,
                dropped_kernels=AllowedKernelLoss(everything=allow_dropped_kernels),
            )
            folder = await export_tree(dist, SCRATCH / "dist")
            publish = partial(
                release.publish_wheels, tag=tag, engine=engine or None, rehearse=rehearse
            )
            return str(await in_thread(publish, env, folder, to, wanted))

    @uncached
    async def manifest(
        self,
        commit: Commit,
        source: Source = _OMITTED,
        stack: Stack = DEFAULT_STACK,
        variants: Variants = None,
        staging: Staging = "",
        dry_run: DryRun = False,
    ) -> str:
        """Join a commit's staged platforms under one tag for each variant"""
        from kiln.commands import release

        async with _opened(self._inputs(source, stack)) as env:
            report = await release.manifest(
                env, variants or (), commit=commit, staging=staging, dry_run=dry_run
            )
        return str(report)

    @uncached
    async def promote(
        self,
        channel: Annotated[str, Doc("The channel to promote to: nightly or release")],
        commit: Commit,
        source: Source = _OMITTED,
        stack: Stack = DEFAULT_STACK,
        tag: GitTag = "",
        variants: Variants = None,
        dry_run: DryRun = False,
        allow_dropped_kernels: AllowDroppedKernels = False,
        cosign: Annotated[dagger.File | None, Doc("The cosign program, to sign with --key")] = None,
        key: Annotated[dagger.Secret | None, Doc("The private key to sign the images with")] = None,
        password: KeyPassword = None,
        staging: Staging = "",
        to: Repositories = None,
    ) -> str:
        """Give a commit's staged images their public names, and move the aliases forward"""
        from kiln.commands import release
        from kiln.dagger_module.environment import SIGNING_KEY

        async with _opened(self._inputs(source, stack)) as env:
            if bool(cosign) != bool(key):
                raise InputError("signing needs both --cosign and --key", "Pass both, or neither.")
            if cosign and key:
                env.signing = Signing(cosign=cosign, key=key, password=password)
            report = await release.promote(
                env,
                variants or (),
                _channel(channel),
                commit=commit,
                tag=tag or None,
                staging=staging,
                to=to or (),
                sign=SIGNING_KEY if env.signing else None,
                dry_run=dry_run,
                allow_dropped_kernels=allow_dropped_kernels,
            )
        return str(report)

    @uncached
    async def roll_back(
        self,
        channel: Annotated[str, Doc("The channel whose aliases to move: nightly or release")],
        source: Source = _OMITTED,
        stack: Stack = DEFAULT_STACK,
        commit: Annotated[str, Doc("The commit to go back to, by default the previous one")] = "",
        tag: Annotated[str, Doc("The git tag of the release to go back to")] = "",
        variants: Variants = None,
        dry_run: DryRun = False,
        to: Repositories = None,
    ) -> str:
        """Move a channel's aliases back to an earlier build"""
        from kiln.commands import release

        async with _opened(self._inputs(source, stack)) as env:
            report = await release.promote(
                env,
                variants or (),
                _channel(channel),
                commit=commit,
                tag=tag or None,
                rollback=True,
                to=to or (),
                dry_run=dry_run,
            )
        return str(report)

    @uncached
    async def prune(
        self,
        source: Source = _OMITTED,
        stack: Stack = DEFAULT_STACK,
        variants: Variants = None,
        keep: Annotated[int, Doc("How many nightlies to keep, by default release.keep")] = 0,
        pin: Annotated[list[str] | None, Doc("Commits whose nightlies to keep too")] = None,
        dry_run: DryRun = False,
    ) -> str:
        """Delete the images and wheels of old nightlies"""
        from kiln.commands import release

        async with _opened(self._inputs(source, stack)) as env:
            pruned = await release.prune(
                env, variants or (), keep=keep or None, pin=pin or (), dry_run=dry_run
            )
        return str(pruned).rstrip()

    @uncached
    async def publish_pypi(
        self,
        dists: Annotated[
            list[dagger.Directory], Doc("The default variant's output for each platform")
        ],
        tag: GitTag,
        password: Annotated[dagger.Secret | None, Doc("The API token for the upload")] = None,
        username: Annotated[str, Doc("The user name for the upload")] = "__token__",
        repository_url: Annotated[str, Doc("A server to upload to instead of PyPI")] = "",
        index_url: Annotated[str, Doc("The package index of --repository-url")] = "",
        dry_run: DryRun = False,
        engine: Engine = "",
    ) -> str:
        """Upload the tagged version's wheels and sdist to PyPI"""
        from kiln.commands import release
        from kiln.dagger_module.checkouts import export_tree

        async with _opened(self._inputs(None, DEFAULT_STACK), has_source=False) as env:
            folders = [await export_tree(d, SCRATCH / f"dist-{n}") for n, d in enumerate(dists)]
            env.install_twine()
            if password:
                os.environ.update(
                    TWINE_USERNAME=username, TWINE_PASSWORD=await password.plaintext()
                )
            publish = partial(
                release.publish_pypi,
                tag=tag,
                engine=engine or None,
                repository_url=repository_url or None,
                index_url=index_url or None,
                dry_run=dry_run,
            )
            return str(await in_thread(publish, env, folders))

    @uncached
    async def reproduce(
        self,
        image: Annotated[str, Doc("The image to reproduce, which kiln pushed")] = "",
        receipt: Annotated[
            dagger.File | None, Doc("The receipt.json of a build, instead of --image")
        ] = None,
        source: Annotated[
            dagger.Directory | None,
            Doc("The project's files, instead of those that git has at the receipt's commit"),
            Ignore(NOT_SOURCE),
        ] = _OMITTED,
        platform: ImagePlatform = None,
        secrets: Secrets = None,
        trust: Annotated[bool, Doc("Give the build's commands the logins of your mirrors")] = False,
    ) -> str:
        """Build an image again with every cache off, and fail unless it comes out the same"""
        from kiln.commands.reproduce import Reproduction, reproduce
        from kiln.plan.revision import PROJECT

        inputs = self._inputs(source, DEFAULT_STACK, secrets)
        async with _opened(inputs, has_source=bool(inputs.source)) as env:
            name = await _build_named(image, receipt, "--image", "--receipt")
            wanted = Reproduction(name, platform, {PROJECT: SOURCE} if inputs.source else {}, trust)
            comparison = await reproduce(env, wanted, env.options)
            if not comparison.identical:
                raise KilnError(
                    f"it did not come out the same:\n{comparison}",
                    f"Note that {comparison.other_kiln}. {CALL.other_kiln()}"
                    if comparison.other_kiln
                    else "Make each of those files independent of when and where it is built.",
                )
        return str(comparison)

    @uncached
    async def inspect(
        self,
        file: Annotated[dagger.File | None, Doc("A wheel, a library or a code object")] = None,
        folder: Annotated[dagger.Directory | None, Doc("A folder, instead of --file")] = None,
        gpu: Annotated[
            str | None, Doc("Fail unless each library has code for this GPU, such as mi300x")
        ] = None,
        require_archs: Annotated[
            str | None, Doc("Fail unless each library was compiled for all of these architectures")
        ] = None,
        strict: Annotated[bool, Doc("Fail if the files show that a library cannot load")] = False,
        as_json: Annotated[bool, Doc("Return one JSON document")] = False,
    ) -> str:
        """Show the GPU code and the ABI needs of any wheel or library, and what cannot load"""
        from kiln.commands import inspection
        from kiln.dagger_module.checkouts import export_tree

        with reporting():
            if file and not folder:
                await file.export(str(path := SOURCE / await file.name()))
            elif folder and not file:
                path = await export_tree(folder, SOURCE / "--folder")
            else:
                raise InputError("there must be one thing to inspect", "Pass --file or --folder.")
            found = await in_thread(inspection.inspect, path, gpu, require_archs)
            text = json.dumps(found.document(), indent=2) if as_json else found.text()
            try:
                inspection.refuse_unfit(found, path, gpu, strict=strict)
            except KilnError as error:
                raise KilnError(f"{text}\n{error.cause}", error.next_step) from None
        return text

    @uncached
    async def diff(
        self,
        old: Annotated[str, Doc("An image that kiln pushed")] = "",
        new: Annotated[str, Doc("The image to compare with it")] = "",
        old_receipt: Annotated[dagger.File | None, Doc("A receipt.json, instead of --old")] = None,
        new_receipt: Annotated[dagger.File | None, Doc("A receipt.json, instead of --new")] = None,
        platform: ImagePlatform = None,
    ) -> str:
        """Show what changed between two builds, and which layers users must pull"""
        from kiln.commands import inspection

        async with _opened(self._inputs(None, DEFAULT_STACK), has_source=False) as env:
            first = await _build_named(old, old_receipt, "--old", "--old-receipt")
            second = await _build_named(new, new_receipt, "--new", "--new-receipt")
            return str(await inspection.diff(env, first, second, platform)).replace(
                f"{SCRATCH}/", ""
            )

    def _inputs(
        self,
        source: dagger.Directory | None,
        stack: str,
        secrets: dagger.Secret | None = None,
        use: list[str] | None = None,
        build_args: list[str] | None = None,
    ) -> ModuleInputs:
        return ModuleInputs(
            source=None if source is _OMITTED else source,
            workspace=self.ws,
            build_args=build_args or [],
            git_dir=self.git_dir,
            stack=stack,
            secrets=secrets,
            uses=use or [],
            ca_bundle=self.ca_bundle,
            mirrors=self.mirrors,
            image_overrides=self.image_overrides,
            registry=self.registry,
            logins=self.logins,
            caches=Caches(
                store=self.store,
                read_stores=self.read_store or [],
                image_store=self.image_store,
                read_image_stores=self.read_image_store or [],
                sccache=self.sccache,
                aws=self.aws,
                storage=self.storage,
            ),
        )


@asynccontextmanager
async def _opened(
    inputs: ModuleInputs, *, has_source: bool = True
) -> "AsyncIterator[ModuleEnvironment]":
    from kiln.dagger_module.environment import ModuleEnvironment

    with reporting():
        yield await ModuleEnvironment.open(inputs, has_source=has_source)


async def _locked(env: "ModuleEnvironment", update: list[str] | None) -> Path:
    from kiln.commands import lock

    loaded = env.load_stack(use=env.inputs.uses)
    await lock.lock(env, loaded, update or ())
    return loaded.lock_file


async def _build_named(image: str, receipt: dagger.File | None, flag: str, file_flag: str) -> str:
    """The image, or the path of the receipt. The flags are those that give either."""
    if bool(image) == bool(receipt):
        raise InputError("this needs exactly one build", f"Pass either {flag} or {file_flag}.")
    if receipt:
        return await receipt.export(str(SCRATCH / file_flag.lstrip("-") / await receipt.name()))
    if image.startswith((".", "/")) or image.endswith(".json"):
        raise InputError(f"{flag} takes an image, and {image} is a path", f"Pass {file_flag}.")
    return image


def _channel(text: str) -> "Channel":
    from kiln.release.channel import Channel

    if text not in list(Channel):
        raise InputError(f'there is no channel "{text}"', "Choose nightly or release.")
    return Channel(text)
