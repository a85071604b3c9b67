"""Reading back a pydantic model that writes a field under one name, and reads it by another.

Left to itself, such a model takes its own JSON to lack that field, and gives it its default.
"""

from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

import msgspec


def validated(cls: Any, plain: Any) -> Any:
    """A model from plain JSON, which may be as it reads it or as it wrote it."""
    data = msgspec.json.encode(plain)
    if _has_aliases(cls) and _rename(cls, renamed := msgspec.json.decode(data)):
        # It was not the model that wrote this, or pydantic is older than `by_name`.
        with suppress(ValueError, TypeError):
            return cls.model_validate_json(msgspec.json.encode(renamed), by_name=True)
    return cls.model_validate_json(data)


@lru_cache(maxsize=1024)
def _has_aliases(cls: Any) -> bool:
    """At any depth. One that isn't fully defined yet can't tell."""
    schema = getattr(cls, "__pydantic_core_schema__", None)
    return not isinstance(schema, dict) or any(
        f"{sort}_alias" in str(schema) for sort in ("validation", "serialization")
    )


def _rename(annotation: Any, plain: Any) -> int:
    """Put the fields that would be missed under their own names, in place, and count them."""
    if not isinstance(plain, dict | list):
        return 0
    if getattr(annotation, "__pydantic_root_model__", False):
        return _rename(annotation.model_fields["root"].annotation, plain)
    if hasattr(annotation, "model_fields"):
        return _rename_fields(annotation, plain) if isinstance(plain, dict) else 0
    parts: Iterable[Any] = plain.values() if isinstance(plain, dict) else plain
    if get_origin(annotation) in (Union, UnionType, Annotated):
        parts = [plain]
    return sum(_rename(inner, part) for inner in get_args(annotation) for part in parts)


def _rename_fields(cls: Any, plain: dict[str, Any]) -> int:
    missed = {}
    count = 0
    for name, field in cls.model_fields.items():
        if (written := field.serialization_alias or name) in plain:
            count += _rename(field.annotation, plain[written])
            if written not in getattr(field.validation_alias, "choices", [field.validation_alias or name]):
                # Otherwise the written name stays too, since another member of a union may read by it.
                minds_extras = cls.model_config.get("extra") in ("allow", "forbid")
                missed[name] = plain.pop(written) if minds_extras else plain[written]
    for name, value in missed.items():
        plain.setdefault(name, value)
    return count + len(missed)
