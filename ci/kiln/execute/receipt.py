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


def make_receipt(
    results: Results,
    loaded: Mapping[str, str],
    pushed: Mapping[str, str],
    staged: Mapping[str, str] | None = None,
) -> Receipt:
    plan, libraries = results.plan, {n: w.facts.libraries for n, w in results.wheels.items()}
    wheels = [
        WheelReceipt(
            step=name,
            filename=output.filename,
            name=output.wheel.name,
            version=output.wheel.version,
            sha256=output.files.record.files[output.files.name],
            size=output.files.record.size,
            abi=newest(f"{k}_{v}" for each in libraries[name] for k, v in each.abi.items()),
        )
        for name, output in results.public_wheels.items()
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
            checked=results.outputs[name].is_checked,
            stored=str(image.address) if image.address else None,
            loaded=loaded.get(name),
            pushed=pushed.get(name),
            staged=(staged or {}).get(name),
            config=image.config if name == "system" else None,
        )
        for name, image in results.images.items()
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
        gpu_code={name: coverage.counts(own) for name, own in libraries.items()},
        gpu_libraries={name: coverage.counts_by_library(own) for name, own in libraries.items()},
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
    output = results.outputs.get(step.name)
    if record := output and output.stored and output.stored.record:
        receipt.builder, receipt.seconds = record.builder, record.seconds
        receipt.toolchain = record.toolchain
    if isinstance(step, ImageStep):
        receipt.source = f"image {step.image.name}"
    if isinstance(step, BuildStep):
        receipt.source = str(step.source)
        receipt.content_key = step.content_key if step.content_key != step.key else None
        if output:
            facts = output.facts
            receipt.outputs, receipt.network = output.files.record.files, facts.network
            receipt.jobs, receipt.warnings = facts.jobs, list(facts.warnings)
            receipt.sccache, receipt.hip, receipt.uncached = (
                facts.sccache,
                facts.hip,
                facts.uncached,
            )
            receipt.python_packages = list(facts.python_packages)
            receipt.system_packages = list(facts.system_packages)
    return receipt
