"""receipt.json: what was built from what."""

import json
from collections.abc import Mapping
from importlib import metadata
from typing import Any, Literal

from pydantic import BaseModel

from kiln.binaries import coverage
from kiln.binaries.library import newest
from kiln.build.results import Results
from kiln.plan.blueprint import Blueprint
from kiln.plan.steps import BuildStep, ImageStep, Step
from kiln.stack.lock import Lock
from kiln.wheels import metadata as wheel_metadata

_NOTED = {"jobs", "warnings", "sccache", "network", "python_packages", "system_packages"}


class StepReceipt(BaseModel):
    name: str
    key: str
    needs: list[str]
    # Whether this build found the step in the store.
    cached: bool
    # If not, why it ran.
    reasons: list[str] = []
    # What the key is the hash of.
    inputs: dict[str, Any]
    # The source, or the image that the step starts from.
    source: str | None = None
    # From here on, of the build that made the output, which may be an earlier one.
    builder: str | None = None
    seconds: float | None = None
    # The digest of the toolchain image if an image store kept it, else that of its packages.
    toolchain: str | None = None
    # "off", or why it was on.
    network: str | None = None
    jobs: int | None = None
    warnings: list[str] = []
    outputs: dict[str, str] = {}
    sccache: dict[str, dict[str, int]] = {}
    python_packages: list[str] = []
    system_packages: list[str] = []


class WheelReceipt(BaseModel):
    step: str
    filename: str
    name: str
    version: str
    sha256: str
    size: int
    # The newest symbol versions that its libraries need, as in {"GLIBC": "2.34"}.
    abi: dict[str, str] = {}


class LayerReceipt(BaseModel):
    digest: str
    size: int
    content: str
    media_type: str = ""


class ImageReceipt(BaseModel):
    digest: str
    layers: list[LayerReceipt]
    # Whether it, or the image on top of it, was started and passed its check.
    checked: bool = False
    # Its place in the image store, its name in the local Docker, and where it was pushed to.
    stored: str | None = None
    loaded: str | None = None
    pushed: str | None = None
    staged: str | None = None
    # Of the system image, on which the others are assembled.
    config: dict[str, Any] | None = None


class Receipt(BaseModel):
    format: Literal[1] = 1
    kiln: str
    stack: str
    variant: str
    platform: str
    # Of its variant: every platform that the stack declares, and whether it is the default.
    platforms: list[str] = []
    is_default: bool = False
    gpu_archs: list[str]
    target: str
    builder: str
    # Of the checkout, where there is one.
    commit: str | None = None
    dirty: bool | None = None
    release: bool = False
    lock: Lock
    steps: list[StepReceipt]
    # The components that were left out, and why.
    skipped: dict[str, str] = {}
    wheels: list[WheelReceipt]
    # Step -> GPU target -> the pieces of code for it in that step's wheel.
    gpu_code: dict[str, dict[str, int]]
    images: dict[str, ImageReceipt]
    blueprint: Blueprint | None = None

    def text(self) -> str:
        return self.model_dump_json(indent=2) + "\n"


def make_receipt(
    results: Results,
    loaded: Mapping[str, str],
    pushed: Mapping[str, str],
    staged: Mapping[str, str] | None = None,
) -> Receipt:
    plan = results.plan
    wheels = [
        WheelReceipt(
            step=name,
            filename=wheel.name,
            name=(about := wheel_metadata.read(wheel)).name,
            version=str(about.version),
            sha256=results.entries[name].record.files[f"wheels/{wheel.name}"],
            size=wheel.stat().st_size,
            abi=newest(f"{k}_{v}" for each in results.libraries(name) for k, v in each.abi.items()),
        )
        for name, wheel in results.delivered.items()
    ]
    images = {
        name: ImageReceipt(
            digest=image.digest,
            layers=[
                LayerReceipt(
                    digest=layer.digest,
                    size=layer.size,
                    content=entry["created_by"].removeprefix("kiln: "),
                    media_type=layer.media_type,
                )
                for layer, entry in zip(image.layers, image.config["history"], strict=True)
            ],
            checked=name in results.checked,
            stored=str(image.address) if image.address else None,
            loaded=loaded.get(name),
            pushed=pushed.get(name),
            staged=(staged or {}).get(name),
            config=image.config if name == "system" else None,
        )
        for name in plan.steps
        if (image := results.images.get(name))
    }
    return Receipt(
        kiln=metadata.version("kiln"),
        stack=plan.stack,
        variant=plan.variant,
        platform=plan.platform,
        platforms=list(plan.platforms),
        is_default=plan.is_default,
        gpu_archs=list(plan.gpu_archs),
        target=plan.target,
        builder=results.builder,
        commit=plan.revision.commit,
        dirty=None if plan.revision.changes is None else bool(plan.revision.changes),
        release=plan.release,
        lock=plan.lock,
        steps=[_step(step, results) for step in plan.steps.values()],
        skipped=plan.skipped,
        wheels=wheels,
        gpu_code={name: coverage.counts(results.libraries(name)) for name in results.wheels},
        images=images,
        blueprint=plan.blueprint,
    )


def _step(step: Step, results: Results) -> StepReceipt:
    receipt = StepReceipt(
        name=step.name,
        key=step.key,
        needs=list(step.needs),
        cached=step.name not in results.reasons,
        reasons=results.reasons.get(step.name, []),
        inputs=json.loads(json.dumps(step.inputs)),
    )
    if record := results.records.get(step.name):
        receipt.builder, receipt.seconds = record.builder, record.seconds
        receipt.toolchain = record.toolchain
    if isinstance(step, ImageStep):
        receipt.source = f"image {step.image.name}"
    if isinstance(step, BuildStep):
        receipt.source = str(step.source)
        if record:
            noted = _NOTED & record.report.keys()
            facts = {"outputs": record.files} | {name: record.report[name] for name in noted}
            return receipt.model_copy(update=facts)
    return receipt
