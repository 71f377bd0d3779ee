"""The JSON Schema of a scenario file, for editors, from the settings classes."""

from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema
from pydantic_core import core_schema

from detector.settings import CATALOGUE
from testbed.config.scenario import Scenario
from traffic.kinds import built_in
from traffic.settings import RESAMPLE

_NULL = {"type": "null"}
_BOUNDS = ("gt", "ge", "lt", "le")  # of a quantity, which a pattern cannot check


def defaults(model: type[BaseModel]) -> dict[str, Any]:
    """By field, as a user would write them; only those worth showing."""
    plain: dict[str, Any] = model.model_construct().model_dump(mode="json", warnings=False)
    return {name: value for name, value in plain.items() if value not in (None, []) and not isinstance(value, dict)}


class _AsWritten(GenerateJsonSchema):
    """A file may extend another or be extended, so no key is required and any can be `null`."""

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        result, model = super().model_schema(schema), schema["cls"]
        result.pop("required", None)
        for name, field in model.model_fields.items():
            own = result["properties"][field.alias or name]
            words = {"description": own.pop("description")} if "description" in own else {}
            words |= {"default": defaults(model)[name]} if name in defaults(model) else {}
            own.pop("default", None)
            result["properties"][field.alias or name] = words | _or_null(own)
        return result

    def dict_schema(self, schema: core_schema.DictSchema) -> JsonSchemaValue:
        result = super().dict_schema(schema)
        for pattern, value in result.pop("patternProperties", {}).items():
            result |= {"propertyNames": {"pattern": pattern}, "additionalProperties": value}
        if isinstance(result["additionalProperties"], dict):
            result["additionalProperties"] = _or_null(result["additionalProperties"])
        return result

    def tagged_union_schema(self, schema: core_schema.TaggedUnionSchema) -> JsonSchemaValue:
        return {"anyOf": super().tagged_union_schema(schema)["oneOf"]}  # the tag may be in the other file

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _or_null(schema: JsonSchemaValue) -> JsonSchemaValue:
    forms = [form for form in schema.get("anyOf", [schema]) if form != _NULL]
    return {"anyOf": [*({key: v for key, v in form.items() if key not in _BOUNDS} for form in forms), _NULL]}


def schema() -> dict[str, Any]:
    kinds = dict.fromkeys(entry.options for entry in CATALOGUE.values())
    models: Any = [(model, "validation") for model in (Scenario, *kinds)]
    parts = models_json_schema(models, schema_generator=_AsWritten)[1]["$defs"]

    choice = parts["Choice"]
    use = {"anyOf": [{"enum": [*CATALOGUE]}, {"type": "string", "pattern": r"\.py:"}]}
    choice["properties"]["use"] |= use
    choice["required"], choice["allOf"] = ["use"], []
    for model in kinds:
        names = [name for name, entry in CATALOGUE.items() if entry.options is model]
        options = parts[model.__name__]
        options["properties"] |= dict.fromkeys(choice["properties"], True)
        named = {"properties": {"use": {"enum": names}}, "required": ["use"]}
        choice["allOf"].append({"if": named, "then": {"$ref": f"#/$defs/{model.__name__}"}})

    # These two take one item in place of a list.
    item = [*use["anyOf"], {"$ref": "#/$defs/Choice"}]
    parts["Detectors"]["properties"]["run"]["anyOf"] = [{"type": "array", "items": {"anyOf": item}}, *item, _NULL]
    for part in ("Replay", "Stream"):
        parts[part]["properties"]["file"]["anyOf"].append({"type": "string"})
    own_kinds = _own_kinds(parts)
    return {"$schema": GenerateJsonSchema.schema_dialect, **parts.pop("Scenario"), **own_kinds, "$defs": parts}


def _own_kinds(parts: dict[str, Any]) -> dict[str, Any]:
    """A stream's kind may have any name, but only in a file that defines kinds or extends another."""
    parts["Stream"]["properties"]["kind"]["anyOf"].insert(0, {"enum": [*built_in().kinds, RESAMPLE]})
    forms = [form for part in parts.values() for form in part.get("properties", {}).get("kind", {}).get("anyOf", [])]
    names = [*built_in().kinds, RESAMPLE, *(form["const"] for form in forms if "const" in form), None]
    streams = {"additionalProperties": {"properties": {"kind": {"enum": names}}}}
    return {
        "if": {"anyOf": [{"required": ["kinds"]}, {"required": ["extends"]}]},
        "else": {"properties": {"traffic": streams, "attacks": streams}},
    }
