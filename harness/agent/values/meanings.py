"""A decoded argument as JSON in one spelling, by which a repeat is known however it is written."""

import contextlib
import dataclasses
from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache
from typing import Any

import msgspec
from msgspec import UNSET

from perdure.agent.values.made_up import as_written, given_parts, parts_of
from perdure.core.values import is_field, is_pydantic

_encode = msgspec.json.Encoder(order="sorted").encode


def meant(value: Any, again: Any, given: Any, filled: bool) -> Any:
    """What a value that was decoded from this JSON means, less what its type made up, such as an id or the time.

    `again` is a second decoding. Where a validator made the two differ, what was given stands. With `filled`, what
    the type made up counts too, if the two agree on it: that may be a constant, or today's date.
    """
    if is_pydantic(type(value)) and value.__pydantic_root_model__:
        value, again = value.root, getattr(again, "root", again)
    if isinstance(value, list | tuple | set | frozenset) and type(again) is type(value):
        return _members(value, again, given, filled)
    if isinstance(value, dict) and isinstance(again, dict):
        value, again = ({str(_simple(key)): item for key, item in each.items()} for each in (value, again))
    if type(again) is type(value) and isinstance(given, dict) and (parts := parts_of(value, given)) is not None:
        return _fields(value, parts, again, given, filled)
    simple = _simple(value)
    return simple if simple is not UNSET and simple == _simple(again) else plainly(given)


def plainly(given: Any) -> Any:
    """JSON with 5 for 5.0."""
    if isinstance(given, dict):
        return {name: plainly(item) for name, item in given.items()}
    if isinstance(given, list):
        return list(map(plainly, given))
    return int(given) if isinstance(given, float) and given.is_integer() else given


def _simple(value: Any) -> Any:
    if isinstance(value, Decimal):
        value = value.normalize()
    elif isinstance(value, datetime) and value.utcoffset() is not None:
        with contextlib.suppress(OverflowError):
            value = value.astimezone(UTC)
    return plainly(as_written(value))


def _members(value: Any, again: Any, given: Any, filled: bool) -> Any:
    is_set, items = isinstance(value, set | frozenset), given if isinstance(given, list) else []
    if not is_set and len(value) == len(again) == len(items):
        return [meant(one, other, item, filled) for one, other, item in zip(value, again, items, strict=True)]
    # Nothing tells which member came from which item, so a field counts as given if any item has it.
    merged = {name: part for item in items for name, part in given_parts(item).items()}
    one, other = ([meant(member, member, merged or given, False) for member in each] for each in (value, again))
    if is_set:
        one, other, given = (sorted(each, key=_encode) for each in (one, other, plainly(items)))
    return one if one == other else plainly(given)


def _fields(value: Any, parts: dict[str, tuple[Any, Any]], again: Any, given: dict[str, Any], filled: bool) -> Any:
    """An object's fields under their attributes' names, since one may be given under several."""
    others = dict((parts_of(again, ()) or {}).values())
    kept = plainly(_beside_fields(value))
    unread = {name: item for name, item in given.items() if name not in parts}
    cls: Any = type(value)
    lacks_some = False
    for name, (place, part) in parts.items():
        default = _default(cls, place)
        # A default that is spelled out leaves the field to its type, just as one that is left out does.
        if name in given and (default is UNSET or given[name] != as_written(default)):
            kept[place] = meant(part, others.get(place), given[name], filled)
        elif not part or part == default:
            if (written := as_written(part)) is not UNSET:
                kept[place] = meant(part, part, written, filled)
        else:
            inner = meant(part, others.get(place), {}, filled)
            lacks_some |= not (filled and inner)
            if inner and (filled or isinstance(inner, dict)):
                kept[place] = inner
    # What seems made up may have been given under a name that only a validator knows.
    return kept | plainly(unread) if lacks_some else kept


def _beside_fields(value: Any) -> dict[str, Any]:
    """A Struct's tag, or the extra keys that a pydantic model allows."""
    if isinstance(value, msgspec.Struct) and (config := value.__struct_config__).tag_field:
        return {config.tag_field: config.tag}
    return (is_pydantic(type(value)) and value.model_extra) or {}


@lru_cache(maxsize=1024)
def _default(cls: Any, attribute: str) -> Any:
    """A field's fixed default, or else something that equals no value."""
    if is_pydantic(cls):
        return cls.model_fields[attribute].default
    if issubclass(cls, msgspec.Struct):
        fields: Any = msgspec.structs.fields(cls)
    else:
        fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else getattr(cls, "__attrs_attrs__", ())
    default: Any = next((field.default for field in fields if field.name == attribute), UNSET)
    return default.default if is_field(default) else default
