"""What has moved or was renamed since a release. kiln.compat keeps each old name working.

All module names are written without the leading `kiln.`.
"""


def _all(old: str, new: str, names: str) -> dict[str, str]:
    return {f"{old}.{name}": f"{new}.{name}" for name in names.split()}


# Packages whose modules all live elsewhere now.
PACKAGES = ("functions", "hosts", "images", "index", "machine")

# Old module -> the module that took its place. Both names give the same module object.
MODULES = {
    "build.finishing": "build.postprocess",
    "build.keeping": "build.storing",
    **_all("functions", "dagger_module", "build caches main release reproduce"),
    "functions.surroundings": "dagger_module.inputs",
    **_all("hosts", "pipelines", "buildkite commands document github jobs places run"),
    "hosts.annotations": "host.annotations",
    "hosts.event": "host.ci_event",
    **_all("images", "oci", "attachments catalogue connection copying daemon ecr files hub"),
    **_all("images", "oci", "inventory manifests reference registry retries"),
    **_all("images", "build", "layers workspace"),
    "images.assemble": "build.image_config",
    "images.oci": "oci.image",
    **_all("index", "release.index", "command directory moves pages pruning publishing"),
    **_all("index", "release.index", "rehearsal rendering s3 view wheel"),
    "index.offer": "release.index.wheel_set",
    "index.shelf": "release.index.storage",
    **_all("machine", "host", "attesting checkout dagger_session engines logins mirrors"),
    **_all("machine", "host", "setup state"),
    **_all("machine", "host.setup", "bootstrap debian doctor emulation services"),
    **_all("machine", "local", "delivery reporting reproduction shell"),
    **_all("machine", "testing", "changes test_images"),
    "machine.ci_job": "pipelines.ci_job",
    "machine.job": "local.build",
    "machine.pipeline": "pipelines.planning",
    "machine.scopes": "local.cache_scopes",
    "machine.stored": "local.plan",
    "machine.testing": "testing.run",
    "machine.wiring": "host.builders",
    "plan.blueprint": "plan.resolved_stack",
    "plan.locking": "lock",
    "plan.testing": "plan.test_image",
    **_all("release", "release.images", "aliases history joining layout origin promotion"),
    **_all("release", "release.images", "pruning report staging"),
    "release.built": "build.push",
    "report.story": "report.build_report",
    "stack.archs": "binaries.archs",
    "store.upkeep": "store.maintenance",
}


def _to(module: str, names: str) -> dict[str, str]:
    return {name: f"{module}:{name}" for name in names.split()}


# Today's module -> the names that have left it -> MODULE:NAME.
NAMES = {
    "build.image_config": _to("oci.labels", "SYSTEM_LABEL PACKAGES"),
    "build.output": _to("receipt", "RECEIPT"),
    "build.receipt": _to("receipt", "StepReceipt WheelReceipt LayerReceipt ImageReceipt Receipt"),
    "dagger_module.inputs": _to("dagger_module.session", "ModuleSession")
    | _to("dagger_module.git", "EngineGit"),
    "functions": _to("dagger_module", "Kiln"),
    "host.builders": _to("host.clients", "host_registries host_fetcher build_settings")
    | _to("host.folders", "new_log_folder own_folder")
    | _to("host.work", "work_folder"),
    "host.setup.debian": _to("host.programs", "program_dirs search_path unpacked"),
    "host.state": _to("host.folders", "cache_dir host_dir")
    | _to("host.stores", "default_store open_stores"),
    "local.delivery": _to("build.delivery", "Delivery") | {"Order": "build.delivery:Destination"},
    "oci.connection": _to("oci.logins", "REFRESH_TOKEN Logins")
    | _to("oci.bodies", "Stream")
    | _to("oci.refusals", "refusal"),
    "report.summary": _to("build.results", "outcome"),
    "reproduce.original": _to("receipt", "parse"),
    "store.aws": _to("store.sccache", "sccache_env"),
    "sources.tree": {
        "STAND_IN_MARK": "wheels.verbatim:PLACEHOLDER_MARK",
        "stand_in": "wheels.verbatim:placeholder",
    },
    "stack.lock": _to("sources.wants", "Section Want describe"),
}

_OVERRIDES = {"stand_ins": "image_overrides"}
_STORAGE = {"shelf": "storage"}
_REPORT = {"story": "report"}
_INPUTS = {"surroundings": "inputs"}

# Today's module -> old word -> new word. It holds for the module's own names, for the members of
# its classes and for the parameters of both.
WORDS = {
    "build.assembly": {"keep_checked": "store_checked"},
    "build.context": {"afresh": "without_sccache"},
    "build.postprocess": {"Finisher": "PostProcessor", "frame": "unstamped"},
    "build.results": {"frames": "unstamped"},
    "build.storing": {"keep": "store_output"},
    "builders.protocol": {"afresh": "without_sccache"},
    "dagger_module.build": _INPUTS,
    "dagger_module.inputs": {"Surroundings": "ModuleInputs", **_OVERRIDES},
    "dagger_module.release": {"order": "options", **_INPUTS},
    "dagger_module.reproduce": _INPUTS,
    "host.state": {"stand_in_references": "image_overrides"},
    "local.delivery": {"order": "destination"},
    "local.reporting": {"Reporter": "LocalReporter", **_REPORT},
    "oci.copying": {"Cargo": "ImageCopy"},
    "plan.pins": _OVERRIDES,
    "plan.planner": _OVERRIDES,
    "plan.resolved_stack": {"Blueprint": "ResolvedStack", "draw": "resolve"},
    "plan.steps": {
        "blueprint": "resolved_stack",
        "frame": "unstamped",
        "stand_ins": "placeholders",
    },
    "release.index.directory": {"DirectoryShelf": "DirectoryStorage"},
    "release.index.pruning": _STORAGE,
    "release.index.publishing": {
        "Order": "PublishOptions",
        "offer": "wheel_set",
        "order": "options",
        **_STORAGE,
    },
    "release.index.rendering": _STORAGE,
    "release.index.s3": {"S3Shelf": "S3Storage"},
    "release.index.storage": {
        "Held": "StoredFile",
        "Shelf": "IndexStorage",
        "open_shelf": "open_storage",
        **_STORAGE,
    },
    "release.index.view": {"leads": "top_level", **_STORAGE},
    "release.index.wheel_set": {"Offer": "WheelSet", "leads": "top_level"},
    "release.pypi": {"offers": "wheel_sets"},
    "report.build_report": {"Story": "BuildReport"},
    "report.files": _REPORT,
    "report.markdown": _REPORT,
    "report.page": _REPORT,
    "reproduce.project": {"blueprint_of": "resolved_stack_of"},
    "settings": _OVERRIDES,
    "sources.tree": {"stand_ins": "placeholders", "standing_in_for": "with_placeholders"},
    "testing.run": {"Order": "TestOptions", "order": "options"},
    "wheels.verbatim": {"check_frame": "check_unstamped", "frame": "unstamped"},
}
