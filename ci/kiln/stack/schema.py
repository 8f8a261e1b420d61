"""The JSON Schema of a stack file as it is typed, before any layer is laid over another."""

import json
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from kiln import resources
from kiln.stack.model import Stack

Schema = dict[str, Any]
# An editor reads 3.12 as a number and `no` as anything, where kiln reads text.
_SCALAR = ["string", "number", "boolean", "null"]
_WHEN = "Keys for a variant, back end, platform, toolchain or python3.N. All words must hold."


class _WithoutDefaults(GenerateJsonSchema):
    def default_schema(self, schema: Any) -> Schema:
        return self.generate_inner(schema["schema"])


def render() -> str:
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


def _text(value: object, indent: str) -> str:
    """JSON with one line for each key of a stack."""
    if not isinstance(value, dict) or len(indent) == 8:
        return json.dumps(value)
    inner = f"{indent}  "
    lines = [f"{inner}{json.dumps(key)}: {_text(each, inner)}" for key, each in value.items()]
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


def _section(name: str, model: Schema) -> Schema:
    """No key is required, as another layer may have it, and null takes any away."""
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
