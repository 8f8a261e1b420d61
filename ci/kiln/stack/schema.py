"""Renders the stack's models as a JSON Schema and as docs/stack-reference.md.

The JSON Schema describes one file as it is typed, before any layer is laid over another.
"""

import ast
import inspect
import json
from functools import cache
from itertools import pairwise
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from kiln import resources
from kiln.stack import fields, model
from kiln.stack.fields import Model
from kiln.stack.model import Stack

Schema = dict[str, Any]
# An editor reads 3.12 as a number and `no` as anything, where kiln reads text.
_SCALAR = ["string", "number", "boolean", "null"]
_WHEN = "Keys for a variant, back end, platform, toolchain or python3.N. All words must hold."

_SECTIONS: dict[str, type[Model]] = {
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
    "`tests`": model.Tests,
    "`tests.areas.NAME`": model.Area,
    "`tests.benchmarks.NAME`": model.Benchmark,
    "`ci`": model.Ci,
    "`ci.pull_requests`": model.Untrusted,
}


def render() -> str:
    _describe_fields()
    raw = Stack.model_json_schema(
        ref_template="#/definitions/{model}", schema_generator=_WithoutDefaults
    )
    models = {**raw.pop("$defs"), "Stack": raw}
    definitions = {name: _section(name, model) for name, model in models.items()}
    toolchains = {"type": "string", "examples": list(resources.shipped(resources.TOOLCHAINS))}
    variant = definitions["Variant"]["properties"]
    variant["toolchain"]["anyOf"] = [toolchains, *variant["toolchain"].pop("allOf")]
    variant["matrix"] = {
        "description": "Lists of values. There is a variant for each combination.",
        "type": "object",
        "additionalProperties": {"type": "array"},
    }
    for section in definitions.values():
        if recipe := section["properties"].get("recipe"):
            recipe["examples"] = list(resources.shipped(resources.RECIPES))
    document = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "A kiln stack",
        "allOf": [{"$ref": "#/definitions/Stack"}],
        "definitions": definitions,
    }
    return _text(document, "") + "\n"


def render_reference() -> str:
    _describe_fields()
    lines = [
        "# Stack reference",
        "",
        "Every key of a stack file. [Write a stack](stacks.md) shows how they fit together.",
        "`make reference` writes this page from the schema.",
    ]
    for title, section in _SECTIONS.items():
        lines += ["", f"## {title}", "", inspect.getdoc(section) or "", ""]
        lines += ["| Key | Meaning |", "| --- | --- |"]
        keys = sorted(section.model_fields.items(), key=lambda item: not item[1].is_required())
        for name, field in keys:
            required = " (required)" if field.is_required() else ""
            lines.append(f"| `{name}`{required} | {field.description} |")
    return "\n".join(lines) + "\n"


@cache
def _describe_fields() -> None:
    """Give each field of each model the docstring that follows it as its description."""
    found: dict[tuple[str, str], str] = {}
    modules = (ast.parse(inspect.getsource(module)) for module in (fields, model))
    for kind in (n for module in modules for n in module.body if isinstance(n, ast.ClassDef)):
        for pair in pairwise(kind.body):
            match pair:
                case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    found[kind.name, name] = inspect.cleandoc(text)
    every = [Model]
    for section in every:
        every += section.__subclasses__()
        for name, field in section.model_fields.items():
            texts = (found.get((base.__name__, name)) for base in section.__mro__)
            field.description = next(filter(None, texts), None)
    # A parent's schema takes in a section's as it stands, so each is first dropped.
    for section in every:
        if "__pydantic_core_schema__" in vars(section):
            del section.__pydantic_core_schema__
    Stack.model_rebuild(force=True)


class _WithoutDefaults(GenerateJsonSchema):
    def default_schema(self, schema: Any) -> Schema:
        return self.generate_inner(schema["schema"])


def _text(value: object, indent: str) -> str:
    """Formats JSON with one line for each key of a stack."""
    if not isinstance(value, dict) or len(indent) == 8:
        return json.dumps(value)
    inner = f"{indent}  "
    lines = [f"{inner}{json.dumps(key)}: {_text(each, inner)}" for key, each in value.items()]
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


def _section(name: str, model: Schema) -> Schema:
    """Returns a section's schema. No key is required, as another layer may have it, and null
    removes any.
    """
    keys = {}
    for key, raw in model["properties"].items():
        keys[key] = {"description": raw["description"], **_value(raw)}
        if "items" in keys[key]:
            keys[f"{key}+"] = keys[key] | {"description": f"Adds to `{key}`."}
    keys["when"] = _when({"$ref": f"#/definitions/{name}"})
    return {"type": ["object", "null"], "properties": keys, "additionalProperties": False}


def _when(case: Schema) -> Schema:
    return {"description": _WHEN, "type": ["object", "null"], "additionalProperties": case}


def _value(raw: Schema) -> Schema:
    if options := [each for each in raw.get("anyOf", ()) if each.get("type") != "null"]:
        return _value(options[0])
    if "$ref" in raw:
        return {"allOf": [{"$ref": raw["$ref"]}]}
    if words := raw.get("enum") or ([raw["const"]] if "const" in raw else None):
        return {"enum": [*words, *(int(word) for word in words if word.isdigit()), None]}
    if raw["type"] == "array":
        return {"type": ["array", *_SCALAR], "items": _value(raw["items"])}
    if raw["type"] == "object":
        each = _value(raw["additionalProperties"])
        case = {"type": "object", "properties": {"when": {}}, "additionalProperties": each}
        return case | {"type": ["object", "null"], "properties": {"when": _when(case)}}
    if raw["type"] == "boolean":
        return {"enum": [True, False, "yes", "no", "on", "off", None]}
    return {"type": _SCALAR}


if __name__ == "__main__":
    print(render_reference(), end="")
