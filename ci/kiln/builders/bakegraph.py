"""A whole plan as one graph, for `docker buildx bake` to build without kiln."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path

from kiln.builders import jobs
from kiln.builders.bakefile import Bakefile, Template
from kiln.plan.steps import MAIN_SOURCE, VENV, AssemblyStep, BuildStep, ImageStep, Launch, Plan
from kiln.sources.fetcher import Fetcher


async def render_graph(plan: Plan, fetcher: Fetcher, folder: Path, network: str) -> str:
    """Write a snapshot of the sources to `folder`, and return the graph that builds from it."""
    shutil.rmtree(folder, ignore_errors=True)
    bake = Bakefile(folder, plan.platform, fetcher.settings, network, prefix=f"{plan.variant}-")
    for step in plan.steps.values():
        if isinstance(step, ImageStep):
            contexts = {"parent": bake.image(step.image)}
            bake.inline(
                step.name, "_image", ["FROM parent"], contexts=contexts, tags=_tags(plan, step.name)
            )
        elif isinstance(step, BuildStep):
            source = folder / "sources" / step.name
            await fetcher.fetch_all(step.sources, source)
            _add_step(bake, plan, step, source)
        else:
            _add_image(bake, plan, step)

    wheels = [step.name for step in plan.build_steps if step.is_public]
    outputs = ["base", "runtime", "check"]
    if wheels:
        output = [Template(f"type=local,dest=${{KILN_OUT}}/{plan.variant}")]
        _gather(bake, "wheels", dict.fromkeys(wheels, ("/wheels", "/wheels")), output=output)
        outputs.insert(0, "wheels")
    _add_check(bake, plan)
    bake.groups[bake.name("").removesuffix("-")] = {"targets": [*map(bake.name, outputs)]}
    bake.groups["default"] = {"targets": list(bake.groups)}
    return bake.render()


def _tags(plan: Plan, step: str) -> list[str]:
    return [Template(f"${{KILN_REGISTRY}}/{plan.stack}:{plan.tag(step)}")]


def _gather(
    bake: Bakefile, name: str, copies: dict[str, tuple[str, str]], **attributes: object
) -> str:
    """Add a target that copies a folder out of each of some steps."""
    lines = [f"COPY --from=step{i} {' '.join(paths)}" for i, paths in enumerate(copies.values())]
    contexts = {f"step{i}": bake.link(step) for i, step in enumerate(copies)}
    return bake.inline(name, "_common", ["FROM scratch", *lines], contexts=contexts, **attributes)


def _add_step(bake: Bakefile, plan: Plan, step: BuildStep, source: Path) -> None:
    if step.prebuilt:
        description = f"{step.source} at {step.source.pin}"
        lines = ["FROM scratch", "COPY . /wheels/"]
        bake.inline(
            step.name, "_common", lines, context=str(source / MAIN_SOURCE), description=description
        )
        return
    empty = str(bake.folder / "empty")
    seen = step.contained.sees
    outputs = {each.name: each.output for each in plan.build_steps if each.name in seen}
    copies = {name: (f"/{output}", f"/{name}/{output}") for name, output in outputs.items()}
    needs = _gather(bake, f"{step.name}--needs", copies) if copies else empty
    if step.stamp is None:
        bake.step(step, source, needs)
        return
    pinned = {name: ("/wheels", f"/{name}/wheels") for name in step.pins}
    pinned |= {"kernels": ("/files", "/kernels/files")} if "kernels" in step.sees else {}
    contexts = {
        "toolchain": bake.link("toolchain"),
        "built": bake.step(step, source, needs, suffix="--built"),
        "pinned": _gather(bake, f"{step.name}--pins", pinned) if pinned else empty,
    }
    context = jobs.write_stamp(step.stamp, step.content_key, bake.folder / "stamps" / step.name)
    description = f"{step.source} at {step.source.pin}"
    bake.add(step.name, "_stamp", context=str(context), contexts=contexts, description=description)


def _add_image(bake: Bakefile, plan: Plan, step: AssemblyStep) -> None:
    context = jobs.write_job(bake.folder / "wheel", ("wheel.Dockerfile",), {})
    parent = system = bake.link("system")
    for name in step.wheels:
        contexts = {"system": system, "parent": parent, "step": bake.link(name)}
        kind = "prefix" if name in step.prefixes else "wheel"
        parent = bake.add(
            f"{name}--layer", "_wheel", context=str(context), contexts=contexts, target=kind
        )
    lines = ["FROM parent", f"ENV VIRTUAL_ENV={VENV} PATH={VENV}/bin:$PATH"]
    # Passed as arguments, the values are never read as Dockerfile syntax.
    for name in step.env:
        lines += [f"ARG KILN_ENV_{name}", f"ENV {name}=$KILN_ENV_{name}"]
    for prefix in step.prefixes.values():
        libraries = f"{prefix}/lib${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}"
        lines.append(f"ENV PATH=$PATH:{prefix}/bin LD_LIBRARY_PATH={libraries}")
    if step.entrypoint:
        lines.append(f"ENTRYPOINT {json.dumps(step.entrypoint)}")
    args = {f"KILN_ENV_{name}": value for name, value in step.env.items()}
    contexts = {"parent": parent}
    for index, copy in enumerate(step.copies):
        copy.tree.copy_to(folder := bake.folder / "files" / step.name / str(index))
        contexts[f"files{index}"], args[f"KILN_TO_{index}"] = str(folder), copy.target
        lines.append(f"ARG KILN_TO_{index}")
        paths = json.dumps(["*" if copy.is_file else ".", f"$KILN_TO_{index}"])
        lines.append(f"COPY --from=files{index} {paths}")
    if step.launch.workdir:
        args["KILN_WORKDIR"] = step.launch.workdir
        lines += ["ARG KILN_WORKDIR", "WORKDIR $KILN_WORKDIR"]
    bake.inline(
        step.name,
        "_image",
        [*lines, *_launch(step.launch)],
        contexts=contexts,
        args=args,
        labels=step.labels,
        tags=_tags(plan, step.name),
    )


def _launch(launch: Launch) -> Iterator[str]:
    if launch.cmd:
        yield f"CMD {json.dumps(launch.cmd)}"
    if launch.user:
        yield f"USER {launch.user}"
    if launch.ports:
        yield f"EXPOSE {' '.join(launch.ports)}"
    if check := launch.healthcheck:
        kind, *words = check.command
        times = {"interval": check.interval, "timeout": check.timeout}
        times["start-period"] = check.start_period
        options = [f"--{name}={seconds}s" for name, seconds in times.items() if seconds]
        options += [f"--retries={check.retries}"] if check.retries else []
        command = json.dumps(["/bin/sh", "-c", *words] if kind == "CMD-SHELL" else words)
        yield " ".join(["HEALTHCHECK", *([kind] if kind == "NONE" else [*options, "CMD", command])])


def _add_check(bake: Bakefile, plan: Plan) -> None:
    runtime = plan.steps["runtime"]
    assert isinstance(runtime, AssemblyStep)
    contexts, lines = {"runtime": bake.link("runtime")}, ["FROM runtime"]
    if modules := [f"--module={name}" for listed in runtime.imports.values() for name in listed]:
        command = json.dumps(["python", "/kiln/probe.py", *modules])
        lines.append(f"RUN --network=none --mount=target=/kiln {command}")
    if "engine" in plan.steps and "engine" not in runtime.imports:
        contexts["engine"] = bake.link("engine")
        mounts = "--mount=target=/kiln --mount=from=engine,target=/in"
        lines.append(f"RUN --network=none {mounts} python /kiln/probe.py /in/wheels/*.whl")
    if runtime.check:
        lines.append(f"RUN --network=none {json.dumps(runtime.check)}")
    context = jobs.write_job(bake.folder / "check", ("probe.py",), {})
    bake.inline("check", "_common", lines, context=str(context), contexts=contexts)
