"""Prints docs/stack-reference.md from the schema."""

import inspect

from kiln.stack import automation, model

_SECTIONS: dict[str, type[model.Model]] = {
    "The top level": model.Stack,
    "`variants.NAME`": model.Variant,
    "`variants.NAME.toolchain`": model.Toolchain,
    "`variants.NAME.toolchain.runtime`": model.ToolchainRuntime,
    "`components.NAME`": model.Component,
    "`engine`": model.Engine,
    "`engine.kernels`": model.Kernels,
    "`source`": model.Source,
    "`inputs.VARIABLE`": model.Input,
    "`checkout`": model.Checkout,
    "`components.NAME.runtime`, `engine.runtime`": model.PartRuntime,
    "`runtime`": model.StackRuntime,
    "`runtime.healthcheck`": model.Healthcheck,
    "`checks`, `variants.NAME.checks`": model.Checks,
    "`release`": model.Release,
    "`release.names`": model.Names,
    "`tests`": automation.Tests,
    "`tests.areas.NAME`": automation.Area,
    "`tests.benchmarks.NAME`": automation.Benchmark,
    "`ci`": automation.Ci,
    "`ci.pull_requests`": automation.Untrusted,
}


def render() -> str:
    lines = [
        "# Stack reference",
        "",
        "Every key of a stack file. [Write a stack](stacks.md) shows how they fit together.",
        "`make reference` writes this page from the schema.",
    ]
    for title, section in _SECTIONS.items():
        lines += ["", f"## {title}", "", inspect.getdoc(section) or "", ""]
        lines += ["| Key | Meaning |", "| --- | --- |"]
        fields = sorted(section.model_fields.items(), key=lambda item: not item[1].is_required())
        for name, field in fields:
            required = " (required)" if field.is_required() else ""
            lines.append(f"| `{name}`{required} | {field.description} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(render(), end="")
