"""Reading arguments as small models write them, where a schema leaves no doubt of what they mean."""

import contextlib
from typing import Any

import msgspec

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


def as_meant(value: Any, schema: Any) -> Any:
    """JSON with quoted numbers, booleans, lists and objects unquoted, and without nulls that stand for "not given"."""
    types = _types(schema)
    if isinstance(value, str) and types and "string" not in types:
        with contextlib.suppress(msgspec.DecodeError, RecursionError):
            value = msgspec.json.decode(_PYTHON_WORDS.get(value, value))
    # A larger float may not be the integer that was written.
    if isinstance(value, float) and "integer" in types and "number" not in types and abs(value) < 2**53:
        return int(value) if value.is_integer() else value
    if isinstance(value, list) and (form := _only(schema, "array")):
        leading = form.get("prefixItems", [])
        return [as_meant(item, leading[n] if n < len(leading) else form.get("items")) for n, item in enumerate(value)]
    if not (isinstance(value, dict) and (form := _only(schema, "object"))):
        return value
    meant = {}
    for name, item in value.items():
        field = form.get("properties", {}).get(name, form.get("additionalProperties"))
        item, types = as_meant(item, field), _types(field)
        if item is not None or not types or "null" in types or name in form.get("required", ()):
            meant[name] = item
    return meant


def in_one_spelling(value: Any, schema: Any, root: dict[str, Any]) -> Any:
    """JSON as a lax validator such as pydantic reads it, less the defaults that its schema names at any depth."""
    schema = {"anyOf": [_resolved(form, root) for form in _forms(_resolved(schema, root))]}
    if isinstance(value, str):
        # A decimal's schema allows both a number and its text.
        return as_meant(value, {"type": "number"} if "number" in _types(schema) else schema)
    if isinstance(value, list) and (form := _only(schema, "array")):
        return [in_one_spelling(item, form.get("items"), root) for item in value]
    if not (isinstance(value, dict) and (form := _only(schema, "object"))):
        return value
    kept = {}
    for name, item in value.items():
        field = form.get("properties", {}).get(name, form.get("additionalProperties"))
        read = in_one_spelling(item, field, root)
        if not (isinstance(field, dict) and "default" in field and field["default"] in (item, read)):
            kept[name] = read
    return kept


def _resolved(schema: Any, root: dict[str, Any]) -> Any:
    match schema:
        case {"$ref": str(reference)}:
            return (root.get("$defs") or root.get("definitions") or {}).get(reference.rpartition("/")[2], {})
    return schema


def _forms(schema: Any) -> list[dict[str, Any]]:
    if not isinstance(schema, dict):
        return [{}]
    choices = schema.get("anyOf") or schema.get("oneOf")
    return [form for choice in choices for form in _forms(choice)] if choices and "type" not in schema else [schema]


def _types(schema: Any) -> set[str]:
    """The JSON types that a schema allows. Empty if it doesn't say."""
    named: list[Any] = [form.get("type") for form in _forms(schema)]
    return {name for each in named for name in (each if isinstance(each, list) else [each])} if all(named) else set()


def _only(schema: Any, type: str) -> dict[str, Any] | None:
    forms = [form for form in _forms(schema) if type in _types(form)]
    return forms[0] if len(forms) == 1 else None
