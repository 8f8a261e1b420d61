"""Makes the receipt of a build."""

import json
from collections.abc import Mapping
from importlib import metadata

from kiln.binaries import coverage
from kiln.binaries.library import newest
from kiln.execute.results import Results
from kiln.plan.steps import BuildStep, ImageStep, Step
from kiln.receipt import (
    ImageReceipt,
    LayerReceipt,
    Receipt,
    StepReceipt,
    ToolchainReceipt,
    WheelReceipt,
)
from kiln.stack.loaded import ResolvedToolchain, definition
from kiln.wheels import metadata as wheel_metadata

_NOTED = {"jobs", "warnings", "sccache", "hip", "uncached", "network"}
_NOTED |= {"python_packages", "system_packages"}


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
            sha256=results.records[name].files[f"wheels/{wheel.name}"],
            size=results.records[name].size,
            abi=newest(f"{k}_{v}" for each in results.libraries(name) for k, v in each.abi.items()),
        )
        for name, wheel in results.outlines.items()
        if name in results.public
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
        pythons=list(plan.pythons),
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
        gpu_code={name: coverage.counts(results.libraries(name)) for name in results.outlines},
        gpu_libraries={
            n: coverage.counts_by_library(results.libraries(n)) for n in results.outlines
        },
        images=images,
        blueprint=plan.resolved_stack,
        toolchain=_toolchain(plan.toolchain) if plan.toolchain else None,
        kiln_revision=results.kiln_revision,
    ).without_logins()


def _toolchain(toolchain: ResolvedToolchain) -> ToolchainReceipt:
    return ToolchainReceipt(
        name=toolchain.name,
        backend=toolchain.backend,
        python=toolchain.python,
        image=toolchain.image,
        runtime_image=toolchain.runtime_image,
        definitions=list(map(definition, toolchain.chain)),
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
        receipt.content_key = step.content_key if step.content_key != step.key else None
        if record:
            noted = _NOTED & record.report.keys()
            facts = {"outputs": record.files} | {name: record.report[name] for name in noted}
            return receipt.model_copy(update=facts)
    return receipt
