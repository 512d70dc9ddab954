"""pydantic models on the wire, in the same JSON as every other kind of class."""

from base64 import b64decode, b64encode
from typing import Any

from pydantic import TypeAdapter
from pydantic_core import SchemaSerializer, SchemaValidator, ValidationError, core_schema


class ModelCodec:
    def __init__(self, cls: type) -> None:
        adapter: TypeAdapter[Any] = TypeAdapter(cls)
        self._serializer = adapter.serializer
        self._validator = adapter.validator
        schema = _for_the_wire(adapter.core_schema)
        if schema != adapter.core_schema:
            # pydantic would otherwise reuse what each model compiled for itself.
            fresh: dict[str, Any] = {"_use_prebuilt": False}
            self._serializer = SchemaSerializer(schema, **fresh)
            self._validator = SchemaValidator(schema, **fresh)

    def write(self, value: Any) -> bytes:
        # By name, since a field's aliases for writing and for reading may differ.
        return self._serializer.to_json(value, by_alias=False, round_trip=True, warnings=False)

    def read(self, payload: str | bytes) -> Any:
        try:
            return self._validator.validate_json(payload, by_name=True)
        except ValidationError as error:
            # pydantic's own text quotes the input, which would put payloads in the logs.
            problems = (
                f"{problem['msg']} - at `{'.'.join(['$', *map(str, problem['loc'])])}`"
                for problem in error.errors()
            )
            raise ValueError("; ".join(problems)) from None


def _for_the_wire(node: Any) -> Any:
    """The schema with bytes as base64 rather than UTF-8, and with unknown fields ignored."""
    if isinstance(node, list):
        return [_for_the_wire(item) for item in node]
    if not isinstance(node, dict):
        return node
    if node.get("type") == "bytes" and "serialization" not in node:
        return core_schema.no_info_before_validator_function(
            lambda value: b64decode(value, validate=True) if isinstance(value, str) else value,
            node,
            serialization=core_schema.plain_serializer_function_ser_schema(
                lambda value: b64encode(value).decode() if isinstance(value, bytes) else value
            ),
        )
    if "serialization" in node and node.get("type") != "model":
        return node
    return {
        name: "ignore"
        if name in ("extra_behavior", "extra_fields_behavior") and value == "forbid"
        else _for_the_wire(value)
        for name, value in node.items()
    }
