"""The module's main object: a function for each variant, and the machine's settings."""

from dataclasses import dataclass, field, replace
from typing import Annotated, Any

import dagger
from dagger import DefaultPath, Doc, Ignore, check, dag, function, object_type, up

from kiln.dagger_module.build import Build, Commit, Staging
from kiln.dagger_module.caches import Caches
from kiln.dagger_module.inputs import ModuleInputs, reporting, uncached
from kiln.dagger_module.signing import KeyPassword, Signing
from kiln.dagger_module.uploads import NOT_INDEX, NOT_SOURCE
from kiln.errors import InputError
from kiln.resources import DEFAULT_STACK

# Dagger fails to apply Ignore to a default of null. It is not told of a default that is no JSON,
# such as this one or a dataclass's factory.
_OMITTED: Any = object()
Source = Annotated[
    dagger.Directory,
    Doc("The project's folder, with the stack file and the sources that it names"),
    DefaultPath("."),
    Ignore(NOT_SOURCE),
]
Stack = Annotated[str, Doc("A stack file inside the source, or the name of a shipped stack")]
GpuArchs = Annotated[
    str | None,
    Doc('The GPU architectures to compile for, such as "gfx90a;gfx942" or "8.0 9.0a+PTX"'),
]
Platform = Annotated[str | None, Doc("The platform to build for, by default the variant's first")]
Secrets = Annotated[
    dagger.Secret | None,
    Doc("Build secrets as NAME=value lines. A step gets those that its `secrets` lists"),
]
Use = Annotated[
    list[str] | None,
    Doc(
        "NAME turns on an optional component. NAME=SOURCE, such as NAME=ref:REF, "
        "switches its source"
    ),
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
    store: Annotated[str, Doc("The store that caches wheels, as s3://BUCKET/PREFIX")] = ""
    read_store: Annotated[
        list[str] | None, Doc("Stores to read wheels from, but never write to")
    ] = None
    image_store: Annotated[
        str, Doc("A repository that caches the toolchain and the other images")
    ] = ""
    read_image_store: Annotated[
        list[str] | None, Doc("Image stores to read, but never write to")
    ] = None
    sccache: Annotated[str, Doc("The address of sccache's cache, as s3://BUCKET/PREFIX")] = ""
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

    @function
    def build_rocm(
        self,
        source: Source,
        stack: Stack = DEFAULT_STACK,
        gpu_archs: GpuArchs = None,
        platform: Platform = None,
        secrets: Secrets = None,
        use: Use = None,
    ) -> Build:
        """Build the rocm variant, for AMD's GPUs"""
        return self.build("rocm", source, stack, gpu_archs, platform, secrets, use)

    @function
    def build_cuda(
        self,
        source: Source,
        stack: Stack = DEFAULT_STACK,
        gpu_archs: GpuArchs = None,
        platform: Platform = None,
        secrets: Secrets = None,
        use: Use = None,
    ) -> Build:
        """Build the cuda variant, for NVIDIA's GPUs"""
        return self.build("cuda", source, stack, gpu_archs, platform, secrets, use)

    @function
    def build_cpu(
        self,
        source: Source,
        stack: Stack = DEFAULT_STACK,
        gpu_archs: GpuArchs = None,
        platform: Platform = None,
        secrets: Secrets = None,
        use: Use = None,
    ) -> Build:
        """Build the cpu variant"""
        return self.build("cpu", source, stack, gpu_archs, platform, secrets, use)

    @function
    def build(
        self,
        variant: Annotated[str, Doc("The name of a variant in the stack")],
        source: Source,
        stack: Stack = DEFAULT_STACK,
        gpu_archs: GpuArchs = None,
        platform: Platform = None,
        secrets: Secrets = None,
        use: Use = None,
    ) -> Build:
        """Build any variant of a stack"""
        inputs = self._inputs(source, stack, secrets, use)
        return Build(inputs=inputs, variant=variant, gpu_archs=gpu_archs, platform=platform)

    @uncached
    async def lock(
        self,
        source: Source,
        stack: Stack = DEFAULT_STACK,
        use: Use = None,
        update: Annotated[list[str] | None, Doc("Steps or images whose pins to update")] = None,
    ) -> dagger.File:
        """Return the stack's lock file, with the pins that calls have used, and any others"""
        from kiln.dagger_module import pins

        with reporting():
            loaded, context = await self._inputs(source, stack, None, use).open()
            await pins.lock(loaded, context, update or ())
            return ModuleInputs.file(loaded.lock_file)

    @uncached
    @check
    async def check_lock(self, source: Source, stack: Stack = DEFAULT_STACK) -> str:
        """Fail if the committed lock lacks a pin, or if something that it pins has moved"""
        from kiln.dagger_module import pins

        with reporting():
            return await pins.check(*await self._inputs(source, stack).open())

    @uncached
    @check
    async def check_gates(
        self,
        source: Source,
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
        source: Source,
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
        source: Source,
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
        channel: Annotated[str, Doc("A channel to move to these wheels: nightly or release")] = "",
        tag: GitTag = "",
        variant: Annotated[str, Doc("The wheels' variant, by default the receipt's")] = "",
        url: Annotated[str, Doc("The index's public address, if it is not the bucket's")] = "",
        rehearse: Annotated[bool, Doc("Test the install command with pip and uv")] = True,
        dry_run: DryRun = False,
        allow_older: Annotated[bool, Doc("Publish a nightly that sorts below the release")] = False,
        allow_dropped_kernels: AllowDroppedKernels = False,
    ) -> str:
        """Add wheels to a static index, and return the command that installs them"""
        from kiln.dagger_module import release
        from kiln.release.index.publish import PublishOptions
        from kiln.release.kernel_loss import AllowedKernelLoss

        with reporting():
            moved = release.channel_of(channel) if channel else None
            options = PublishOptions(
                variant,
                commit,
                moved,
                [tag] if tag else [],
                url=url,
                dry_run=dry_run,
                allow_older=allow_older,
                dropped_kernels=AllowedKernelLoss(everything=allow_dropped_kernels),
            )
            inputs = self._inputs(dist, DEFAULT_STACK)
            return await release.publish_wheels(inputs, to, options, rehearse=rehearse)

    @uncached
    async def manifest(
        self,
        commit: Commit,
        source: Source,
        stack: Stack = DEFAULT_STACK,
        variants: Variants = None,
        staging: Staging = "",
        dry_run: DryRun = False,
    ) -> str:
        """Join a commit's staged platforms under one tag for each variant"""
        from kiln.dagger_module import release

        with reporting():
            inputs = self._inputs(source, stack)
            return await release.manifest(inputs, commit, variants or (), staging, dry_run=dry_run)

    @uncached
    async def promote(
        self,
        channel: Annotated[str, Doc("The channel to promote to: nightly or release")],
        commit: Commit,
        source: Source,
        stack: Stack = DEFAULT_STACK,
        tag: GitTag = "",
        variants: Variants = None,
        dry_run: DryRun = False,
        allow_dropped_kernels: AllowDroppedKernels = False,
        cosign: Annotated[dagger.File | None, Doc("The cosign program, to sign with --key")] = None,
        key: Annotated[dagger.Secret | None, Doc("The private key to sign the images with")] = None,
        password: KeyPassword = None,
    ) -> str:
        """Give a commit's staged images their public names, and move the aliases forward"""
        from kiln.dagger_module import release

        with reporting():
            if bool(cosign) != bool(key):
                raise InputError("signing needs both --cosign and --key", "Pass both, or neither.")
            signing = Signing(cosign=cosign, key=key, password=password) if cosign and key else None
            return await release.promote(
                self._inputs(source, stack),
                channel,
                commit,
                tag,
                variants or (),
                dry_run=dry_run,
                signing=signing,
                allow_dropped_kernels=allow_dropped_kernels,
            )

    @uncached
    async def roll_back(
        self,
        channel: Annotated[str, Doc("The channel whose aliases to move: nightly or release")],
        source: Source,
        stack: Stack = DEFAULT_STACK,
        commit: Annotated[str, Doc("The commit to go back to, by default the previous one")] = "",
        tag: Annotated[str, Doc("The git tag of the release to go back to")] = "",
        variants: Variants = None,
        dry_run: DryRun = False,
    ) -> str:
        """Move a channel's aliases back to an earlier build"""
        from kiln.dagger_module import release

        with reporting():
            inputs = self._inputs(source, stack)
            return await release.roll_back(
                inputs, channel, commit, tag, variants or (), dry_run=dry_run
            )

    @uncached
    async def prune(
        self,
        source: Source,
        stack: Stack = DEFAULT_STACK,
        variants: Variants = None,
        keep: Annotated[int, Doc("How many nightlies to keep, by default release.keep")] = 0,
        pin: Annotated[list[str] | None, Doc("Commits whose nightlies to keep too")] = None,
        dry_run: DryRun = False,
    ) -> str:
        """Delete the images and wheels of old nightlies"""
        from kiln.dagger_module import release

        with reporting():
            inputs = self._inputs(source, stack)
            return await release.prune(inputs, variants or (), keep, pin or (), dry_run=dry_run)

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
    ) -> str:
        """Upload the tagged version's engine wheels to PyPI"""
        from kiln.dagger_module import release

        with reporting():
            inputs, urls = self._inputs(dag.directory(), DEFAULT_STACK), (repository_url, index_url)
            return await release.publish_pypi(
                inputs, dists, tag, (username, password), urls, dry_run=dry_run
            )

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
        platform: Annotated[str | None, Doc("The platform to take from a multi-arch image")] = None,
        secrets: Secrets = None,
        trust: Annotated[bool, Doc("Give the build's commands the logins of your mirrors")] = False,
    ) -> str:
        """Build an image again with every cache off, and fail unless it comes out the same"""
        from kiln.dagger_module import reproduce

        with reporting():
            source = None if source is _OMITTED else source
            inputs = self._inputs(source or dag.directory(), DEFAULT_STACK, secrets)
            return await reproduce.reproduce(
                inputs, image, receipt, platform, has_source=bool(source), trust=trust
            )

    def _inputs(
        self,
        source: dagger.Directory,
        stack: str,
        secrets: dagger.Secret | None = None,
        use: list[str] | None = None,
    ) -> ModuleInputs:
        return ModuleInputs(
            source=source,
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
