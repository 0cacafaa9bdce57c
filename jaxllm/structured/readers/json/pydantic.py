"""Builds a Pydantic model's schema, adding the commonest checks that Pydantic leaves out of it."""

import re
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from jaxllm.structured.readers import dialects


class _Generator(GenerateJsonSchema):
    """Generates stricter schemas than Pydantic does, so that outputs also pass its validation."""

    def decimal_schema(self, schema: Any) -> JsonSchemaValue:
        """Allows only numbers with the right digits. Pydantic's schema also allows any string."""
        number: JsonSchemaValue = super().decimal_schema(schema)["anyOf"][0]
        digits, places = schema.get("max_digits"), schema.get("decimal_places")
        if places is None:
            return number
        limits: dict[str, Any] = {"multipleOf": float(f"1e-{places}")}
        edge = 10 ** min(15 if digits is None else digits, 15) / 10**places  # A float holds 15.
        return number | {"allOf": [limits | {"exclusiveMinimum": -edge, "exclusiveMaximum": edge}]}

    def str_schema(self, schema: Any) -> JsonSchemaValue:
        """Rewrites a pattern from Rust's syntax, which Pydantic uses, to JavaScript's."""
        found = super().str_schema(schema)
        if "pattern" in found:
            found["pattern"] = dialects.as_javascript(found["pattern"])
        return found

    def uuid_schema(self, schema: Any) -> JsonSchemaValue:
        """Adds a pattern for a UUID's version, for which Pydantic uses a non-standard format."""
        if not (version := schema.get("version")):
            return super().uuid_schema(schema)
        pattern = f"^H{{8}}-H{{4}}-{version}H{{3}}-[89ab]H{{3}}-H{{12}}$".replace("H", "[0-9a-f]")
        return super().uuid_schema(schema) | {"pattern": pattern}

    def url_schema(self, schema: Any) -> JsonSchemaValue:
        schemes = "|".join(map(re.escape, schema.get("allowed_schemes") or ()))
        return super().url_schema(schema) | (
            {"pattern": f"^({schemes})://[a-z]"} if schemes else {}
        )

    def dict_schema(self, schema: Any) -> JsonSchemaValue:
        found = super().dict_schema(schema)
        if schema.get("keys_schema", {}).get("type") == "int":
            found["propertyNames"] = {"pattern": "^(0|-?[1-9][0-9]{0,17})$"}
        return found


def schema_of(model: Any) -> JsonSchemaValue:
    found: JsonSchemaValue = model.model_json_schema(schema_generator=_Generator)
    return found
