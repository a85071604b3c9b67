"""Reading back a pydantic model that writes a field under one name, and reads it by another.

Left to itself, such a model takes its own JSON to lack that field, and gives it its default. So the JSON is renamed
first, along the model's core schema, which has every alias at any depth.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

_Schema = dict[str, Any]
_OBJECTS = ("model-fields", "typed-dict", "dataclass-args")
_WRAPPED = ("schema", "json_schema", "lax_schema", "arguments_schema")


def validated(cls: Any, plain: Any) -> Any:
    """A model from plain JSON, which may be as it reads it or as it wrote it."""
    data = msgspec.json.encode(plain)
    if (schema := _schema_with_aliases(cls)) is None:
        return cls.model_validate_json(data)
    renaming = _Renaming(schema, data, guesses=True)
    if renaming.has_guessed:
        with suppress(ValueError):
            return renaming.read_as(cls)
        renaming = _Renaming(schema, data, guesses=False)
    return renaming.read_as(cls)


@lru_cache(maxsize=1024)
def _schema_with_aliases(cls: Any) -> _Schema | None:
    # Copying it completes a model that names a class which was defined after it.
    schema = dict(getattr(cls, "__pydantic_core_schema__", {}))
    return schema if any(f"{sort}_alias" in str(schema) for sort in ("validation", "serialization")) else None


class _Field(NamedTuple):
    name: str
    written: str
    # The paths at which it is looked for.
    read: list[list[Any]]
    schema: _Schema
    is_required: bool


def _fields(schema: _Schema, config: _Schema) -> Iterator[_Field]:
    fields = schema["fields"]
    for name, field in fields.items() if isinstance(fields, dict) else ((each["name"], each) for each in fields):
        alias = field.get("validation_alias") if config.get("validate_by_alias", True) else None
        read = [[alias or name]] if not isinstance(alias, list) else alias if isinstance(alias[0], list) else [alias]
        if config.get("validate_by_name"):
            read = [*read, [name]]
        is_required = field.get("required", True) and field["schema"]["type"] != "default"
        yield _Field(name, field.get("serialization_alias") or name, read, field["schema"], is_required)


def _has(plain: Any, path: list[Any]) -> bool:
    with suppress(LookupError, TypeError):
        for step in path:
            if isinstance(plain, str):
                return False
            plain = plain[step]
        return True
    return False


def _may_have(plain: dict[str, Any], field: _Field) -> bool:
    """False if this field shows that the object is another member of a union."""
    if field.written not in plain:
        return not field.is_required or any(_has(plain, path) for path in field.read)
    tags = (field.schema["schema"] if field.schema["type"] == "default" else field.schema).get("expected")
    return tags is None or plain[field.written] in [getattr(tag, "value", tag) for tag in tags]


class _Renaming:
    """A model's JSON, with each field that would be missed put where it is read.

    It is a guess to rename a key of an object that the model may not have written, where it may mean something else.
    """

    def __init__(self, schema: _Schema, data: bytes, guesses: bool) -> None:
        self.has_guessed = False
        self._guesses = guesses
        self._options: dict[str, bool] = {}
        self._definitions = {each["ref"]: each for each in schema.get("definitions", ())}
        self._plain = msgspec.json.decode(data)
        self._walk(schema, self._plain, {}, False)

    def read_as(self, cls: Any) -> Any:
        return cls.model_validate_json(msgspec.json.encode(self._plain), **self._options)

    def _walk(self, schema: _Schema, plain: Any, config: _Schema, in_union: bool) -> None:
        if not isinstance(plain, dict | list):
            return
        config = schema.get("config", config)
        if schema.get("type") in _OBJECTS and isinstance(plain, dict):
            self._rename(schema, plain, config, in_union)
        for inner, part in self._below(schema, plain):
            self._walk(inner, part, config, in_union or "choices" in schema)

    def _below(self, schema: _Schema, plain: Any) -> list[tuple[_Schema, Any]]:
        """The schemas within one, each with the JSON that it reads."""
        if choices := schema.get("choices") or schema.get("steps"):
            members = choices.values() if isinstance(choices, dict) else choices
            return [(each[0] if isinstance(each, tuple) else each, plain) for each in members]
        if schema.get("schema_ref") in self._definitions:
            return [(self._definitions[schema["schema_ref"]], plain)]
        if isinstance(plain, dict) and "values_schema" in schema:
            return [(schema["values_schema"], part) for part in plain.values()]
        items = schema.get("fields" if schema.get("type") == "named-tuple" else "items_schema")
        items = items or schema.get("arguments_schema")
        if isinstance(plain, list) and isinstance(items, list):
            return [(items[min(place, len(items) - 1)], part) for place, part in enumerate(plain) if items]
        if isinstance(plain, list) and "items_schema" in schema and items:
            return [(items, part) for part in plain]
        return [(schema[key], plain) for key in _WRAPPED if isinstance(schema.get(key), dict)]

    def _rename(self, schema: _Schema, plain: dict[str, Any], config: _Schema, in_union: bool) -> None:
        fields = list(_fields(schema, config))
        if in_union and not all(_may_have(plain, field) for field in fields):
            return
        written = {field.written for field in fields}
        heads = {path[0] for field in fields for path in field.read}
        is_own = plain.keys() == written
        in_place = {field.written for field in fields if [field.written] in field.read}
        missed = []
        for field in fields:
            found = next((path for path in field.read if _has(plain, path)), None)
            # In the model's own JSON, what is found may be another field, which is itself read by another name.
            if found and (not is_own or len(found) > 1 or found[0] in in_place):
                if len(found) == 1:
                    self._walk(field.schema, plain[found[0]], config, in_union)
            elif field.written in plain and (is_own or not any([field.written] in each.read for each in fields)):
                is_path = field.written in heads and isinstance(plain[field.written], dict | list)
                is_guess = is_path or not written.issuperset(plain)
                self.has_guessed |= is_guess
                if self._guesses or not is_guess:
                    self._walk(field.schema, plain[field.written], config, in_union)
                    missed.append((field, plain[field.written]))
        # Otherwise the written name stays too, since another member of a union may read by it.
        if (schema.get("extra_behavior") or config.get("extra_fields_behavior")) in ("allow", "forbid"):
            for field, _ in missed:
                plain.pop(field.written, None)
        for field, value in missed:
            name = next((path[0] for path in field.read if len(path) == 1), None)
            if name is None:
                self._options["by_name"] = True
            plain[name or field.name] = value
