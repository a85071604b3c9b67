"""Stored fields that a document's type lacks, as after a rename. An edit carries them over, so that none is lost."""

from __future__ import annotations

from collections.abc import Container, Iterator
from typing import Any, NamedTuple

from perdure.core import values


class Strays(NamedTuple):
    """Those of one decoded `value`: its `own` with their JSON, and those `below` its fields or items."""

    value: Any
    own: dict[str, Any]
    below: dict[str | int, Strays]
    # What it held when it was read, if it is a list.
    items: list[Any]

    def paths(self, at: str = "$") -> list[str]:
        """Each once, however many items of a list have it."""
        found = [f"{at}.{name}" for name in self.own]
        for key, inner in self.below.items():
            found += inner.paths(f"{at}[]" if isinstance(key, int) else f"{at}.{key}")
        return list(dict.fromkeys(found))

    def names(self) -> list[tuple[type, str]]:
        """Each once, with the class that lacks it."""
        found = [(type(self.value), name) for name in self.own]
        return list(dict.fromkeys(found + [each for inner in self.below.values() for each in inner.names()]))


def _parts(value: Any, written: Any) -> Iterator[tuple[Any, Any]]:
    """A value's fields or items, each with its key in the JSON that was written of it."""
    if isinstance(written, list) and isinstance(value, list | tuple) and len(value) == len(written):
        yield from enumerate(value)
    elif isinstance(written, dict):
        yield from values.written_fields(value, written)


def find(value: Any, written: Any, stored: Any) -> Strays | None:
    """What `stored` has beyond the `value` that was decoded from it, and is encoded as `written`."""
    if written == stored or type(written) is not type(stored) or not isinstance(stored, dict | list):
        return None
    parts = dict(_parts(value, written))
    own = {}
    if isinstance(stored, dict):
        known = values.fields_of(value) or {}
        own = {name: each for name, each in stored.items() if name not in written and name not in known}
        parts = {key: part for key, part in parts.items() if key in stored}
    elif len(stored) != len(written):
        return None
    below = {key: inner for key, part in parts.items() if (inner := find(part, written[key], stored[key]))}
    return Strays(value, own, below, list(parts.values())) if own or below else None


def restore(strays: Strays, value: Any, written: Any, names: Container[tuple[type, str]]) -> None:
    """Add some to the JSON of the edited value. An item's follow it, or pass to the one that took its place."""
    if type(value) is not type(strays.value):
        return
    parts = list(_parts(value, written))
    places = {id(item): place for place, item in enumerate(strays.items)} if isinstance(written, list) else {}
    taken = {places.get(id(part)) for _, part in parts}
    for key, part in parts:
        was_at = places.get(id(part), None if key in taken else key)
        if was_at in strays.below:
            restore(strays.below[was_at], part, written[key], names)
    for name, each in strays.own.items():
        if (type(value), name) in names:
            written.setdefault(name, each)
