"""What an argument's type makes up as it is decoded, such as an id or the time, and how to have the same again.

Writing the decoded arguments out and reading them back wouldn't do: aliases, secrets and excluded fields don't survive
that, and validators would run on their own results. So the arguments stay as they were given, and *notes* hold the
values that weren't given, or that two decodings disagree on. Those go into each later one, after its validators.

Notes are plain JSON: a value in a list of one, or an object with the notes on each part.
"""

import copy
import dataclasses
from collections.abc import Container
from typing import Any, cast

import msgspec

from perdure.core import values
from perdure.core.errors import InvalidValue
from perdure.core.values import is_field, within

_EMPTY = (None, list, dict, set, frozenset, tuple)


def may_vary(annotation: Any) -> bool:
    """Whether decoding this type runs code of its own, which could give something else next time."""
    return any(map(_runs_code, within(annotation, set())))


def _runs_code(part: Any) -> bool:
    if not isinstance(part, type):
        return part.default_factory not in _EMPTY if is_field(part) else type(part).__name__.endswith("Validator")
    if values.is_pydantic(part):
        return _schema_runs_code(cast(Any, part).__pydantic_core_schema__)
    if issubclass(part, msgspec.Struct):
        factories = [each.default_factory for each in msgspec.structs.fields(part)]
    else:
        factories = (
            [each.default_factory for each in dataclasses.fields(part)] if dataclasses.is_dataclass(part) else []
        )
    has_factory = any(each not in (*_EMPTY, msgspec.NODEFAULT, dataclasses.MISSING) for each in factories)
    return has_factory or hasattr(part, "__post_init__") or hasattr(part, "__attrs_attrs__")


def _schema_runs_code(schema: Any) -> bool:
    """The same of one of pydantic's core schemas. That of a model which isn't fully defined yet can't tell."""
    if isinstance(schema, list | tuple):
        return any(map(_schema_runs_code, schema))
    if not isinstance(schema, dict):
        return type(schema).__name__ == "MockCoreSchema"
    inner = [each for name, each in schema.items() if name != "default" or schema.get("type") != "default"]
    has_code = schema.get("post_init") or schema.get("custom_init") or str(schema.get("type")).startswith("function")
    return bool(has_code) or schema.get("default_factory") not in _EMPTY or _schema_runs_code(inner)


def notes_on(value: Any, again: Any, given: Any, above: tuple[int, ...] = ()) -> Any:
    """The notes on a value that was decoded from this JSON, if it needs any. `again` is a second decoding."""
    named = given_parts(given)
    parts = parts_of(value, named)
    # A collection that was made up whole may be of another size next time.
    if parts is None or (given is None and _is_json(value)):
        written = as_written(value)
        is_steady = written == given or (given is not None and written == as_written(again))
        return None if is_steady or written is msgspec.UNSET else [written]
    if id(value) in above:
        return None
    others = {name: part for name, (_, part) in (parts_of(again, named) or {}).items()}
    found = {
        name: notes_on(part, others.get(name), named.get(name), (*above, id(value)))
        for name, (_, part) in parts.items()
    }
    return {name: notes for name, notes in found.items() if notes} or None


def put_back(value: Any, notes: Any, *, strict: bool) -> Any:
    """A fresh decoding with the values of an earlier one. If one has no place, `strict` raises `InvalidValue`."""
    if isinstance(notes, list):
        try:
            return _read(notes[0], like=value)
        except Exception as error:
            if strict:
                raise InvalidValue(f"A value that its type made up can't be given to it again: {error}") from None
            return value
    parts = parts_of(value, notes) or {}
    if strict and (gone := notes.keys() - parts.keys()):
        raise InvalidValue(f"Its type made up a value for `{min(gone)}`, and no longer has that field.")
    changes = {
        place: new
        for name, (place, part) in parts.items()
        if name in notes and (new := put_back(part, notes[name], strict=strict)) is not part
    }
    return _changed(value, changes) if changes else value


def still_valid(notes: Any, old: Any, new: Any) -> Any:
    """The notes that outlast a change of the given JSON, which has the last word on whatever it sets."""
    if not isinstance(notes, dict):
        return notes if new is None or new == old else None
    old, new = given_parts(old), given_parts(new)
    left = {name: still_valid(each, old.get(name), new.get(name)) for name, each in notes.items()}
    return {name: each for name, each in left.items() if each} or None


def given_parts(given: Any) -> dict[str, Any]:
    if isinstance(given, list):
        return {str(index): item for index, item in enumerate(given)}
    return given if isinstance(given, dict) else {}


def parts_of(value: Any, in_use: Container[str]) -> dict[str, tuple[Any, Any]] | None:
    """A value's parts by their names in JSON, each with its key, index or attribute. None if it is all of a piece."""
    if isinstance(value, dict):
        return {str(key): (key, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return {str(index): (index, item) for index, item in enumerate(value)}
    cls = type(value)
    if isinstance(value, msgspec.Struct):
        names = dict(zip(value.__struct_encode_fields__, value.__struct_fields__, strict=True))
    elif values.is_pydantic(cls):
        names = {_spelling(name, field, in_use): name for name, field in cls.model_fields.items()}
    elif dataclasses.is_dataclass(cls):
        names = {field.name: field.name for field in dataclasses.fields(cls)}
    elif hasattr(cls, "__attrs_attrs__"):
        names = {field.name: field.name for field in cls.__attrs_attrs__}
    else:
        return None
    return {name: (attribute, getattr(value, attribute, None)) for name, attribute in names.items()}


def _spelling(name: str, field: Any, in_use: Container[str]) -> str:
    """Of the names by which pydantic may read a field, the one that is in use, or else the first."""
    choices = getattr(field.validation_alias, "choices", [field.validation_alias])
    names = [each for each in (*choices, name) if isinstance(each, str)]
    return next((each for each in names if each in in_use), names[0])


def _changed(value: Any, changes: dict[Any, Any]) -> Any:
    """A copy, since a factory may give out one object to all. None of its type's checks runs again."""
    if isinstance(value, tuple):
        return tuple.__new__(type(value), (changes.get(index, item) for index, item in enumerate(value)))
    value = copy.copy(value)
    for place, part in changes.items():
        if isinstance(value, dict | list):
            value[place] = part
        elif isinstance(value, msgspec.Struct):
            msgspec.structs.force_setattr(value, place, part)
        else:
            object.__setattr__(value, place, part)
    return value


def _is_json(value: Any) -> bool:
    return type(value) in (list, dict) and as_written(value) == value


def as_written(value: Any) -> Any:
    """A value as JSON, or else as its own text. `UNSET` if it has neither, or is a secret."""
    try:
        written = values.plain(value)
    except values.UNENCODABLE:
        has_text = cast(Any, type(value)).__str__ is not object.__str__ and not hasattr(value, "get_secret_value")
        return values.clean(str(value)) if has_text else msgspec.UNSET
    return sorted(written, key=repr) if isinstance(value, set | frozenset) else written


def _read(written: Any, like: Any) -> Any:
    """What was written, as a value of the type that this one has."""
    if as_written(like) == written:
        return like
    if written is None:
        return None
    cls: Any = type(like)
    if isinstance(like, list | set | frozenset) and like:
        cls = cls[type(next(iter(like)))]
    elif like is None:
        raise TypeError("there is none now, to tell its type by")
    try:
        value = values.decode(msgspec.json.encode(written), cls)
    except InvalidValue:
        value = cls(written)
    if as_written(value) != written:
        raise TypeError(f"it is no {type(like).__name__}")
    return value
