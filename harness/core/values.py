"""Python values to JSON and back, so that a value reads the same live and after a restart."""

import dataclasses
import json
import math
import re
import sys
import typing
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import PurePath
from typing import Any, Literal

import msgspec

from perdure.core import aliases
from perdure.core.errors import InvalidValue, LimitExceeded, describe
from perdure.core.limits import Limits

_COLLECTIONS = (list, tuple, set, frozenset)
_SURROGATE = re.compile("[\ud800-\udfff]")


def clean(text: str) -> str:
    """Text with lone surrogates, which no encoding can hold, replaced by U+FFFD."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def check_name(what: str, name: object) -> str:
    """A valid id or key. These are looked up exactly, so one is refused where a value would be repaired."""
    if not isinstance(name, str) or not name or "\0" in name or len(name) > 1000 or clean(name) != name:
        raise InvalidValue(f"{what} must be a string of 1 to 1,000 Unicode characters without NUL, not {name!r:.80}.")
    return name


def is_pydantic(cls: object) -> bool:
    return isinstance(cls, type) and hasattr(cls, "model_validate_json")


def is_field(value: object) -> bool:
    """Whether it is what `pydantic.Field` returns."""
    found = type(value).__name__ == "FieldInfo" and type(value).__module__.startswith("pydantic")
    if found and not hasattr(value, "metadata"):
        raise TypeError("it is pydantic 1's Field. Use pydantic 2's")
    return found


def within(annotation: Any, seen: set[int]) -> Iterator[Any]:
    """The types and the metadata that an annotation is made of, down to the fields of its classes."""
    yield annotation
    inner = [*typing.get_args(annotation), typing.get_origin(annotation)] if typing.get_origin(annotation) else []
    if id(annotation) not in seen and not inner and not is_pydantic(annotation):
        seen.add(id(annotation))
        inner = [getattr(annotation, name) for name in ("__value__", "__supertype__") if hasattr(annotation, name)]
        if isinstance(annotation, type):
            # A name that can't be found is reported when the schema is made.
            with suppress(NameError):
                inner += typing.get_type_hints(annotation, include_extras=True).values()
            if dataclasses.is_dataclass(annotation):
                inner += [field.default for field in dataclasses.fields(annotation)]
    for each in inner:
        yield from within(each, seen)


def to_plain(value: Any) -> Any:
    if is_pydantic(type(value)):
        return value.model_dump(mode="json", by_alias=True, round_trip=True, fallback=plain)
    if isinstance(value, PurePath):
        return str(value)
    for builtin in (str, int, float):
        if isinstance(value, builtin):
            return builtin(value)
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"a {type(value).__name__} is not JSON")


def from_plain(cls: Any, value: Any) -> Any:
    if is_pydantic(cls):
        return aliases.validated(cls, value)
    if isinstance(cls, type) and issubclass(cls, PurePath):
        return cls(value)
    if isinstance(cls, type) and isinstance(value, cls):
        return value
    raise TypeError(f"Expected `{getattr(cls, '__name__', cls)}`, got `{type(value).__name__}`")


_encode = msgspec.json.Encoder(enc_hook=to_plain).encode
_encode_sorted = msgspec.json.Encoder(order="sorted").encode
UNENCODABLE = (TypeError, ValueError, OverflowError, RecursionError, msgspec.EncodeError)


@lru_cache(maxsize=1024)
def _decoder(type: Any) -> Callable[[bytes | msgspec.Raw], Any]:
    read = msgspec.json.Decoder(type, dec_hook=from_plain).decode
    # msgspec accepts the type, so annotations that the search can't follow are no reason to refuse it.
    with suppress(Exception):
        if "pydantic" in sys.modules and any(map(is_field, within(type, set()))):
            return lambda data: _with_defaults(read(data))
    return read


def _with_defaults(value: Any) -> Any:
    """A decoded value, mended in place: msgspec takes a dataclass's `pydantic.Field` itself for the default."""
    fields = {} if is_pydantic(type(value)) else fields_of(value) or {}
    for part in value if isinstance(value, _COLLECTIONS) else fields.values():
        _with_defaults(part)
    if dataclasses.is_dataclass(value):
        known = dict(fields)
        for name, part in fields.items():
            if is_field(part):
                if part.is_required():
                    raise msgspec.ValidationError(f"Object missing required field `{name}`")
                known[name] = part.get_default(call_default_factory=True, validated_data=known)
                object.__setattr__(value, name, known[name])
    return value


def decode(data: bytes | msgspec.Raw, type: Any = Any, what: str = "The value") -> Any:
    read = _decoder(type)
    try:
        return read(data)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InvalidValue(f"{what} doesn't fit its type: {error}") from None
    except Exception as error:
        # A validator may refuse with any exception, and msgspec and pydantic translate only a few.
        raise InvalidValue(f"{what} doesn't fit its type: {describe(error)}") from error


def encode(value: Any, limits: Limits, type: Any = Any, what: str = "The value", *, canonical: bool = False) -> bytes:
    """JSON that is known to decode as `type`. `canonical` JSON has fields and sets in one order."""
    encoder = _encode_canonical if canonical else _encode
    try:
        data = encoder(value)
        # The walk is slow, so it is kept for JSON that could hide a NaN or be too deep.
        if not isinstance(value, str) and (data.find(b"null") >= 0 or _may_be_deeper(data, limits.json_depth)):
            _Walk(limits, what, "refuse").repair(value)
    except (InvalidValue, LimitExceeded):
        raise
    except UNENCODABLE:
        try:
            data = encoder(_Walk(limits, what, "refuse").repair(value))
        except InvalidValue:
            raise
        except UNENCODABLE as error:
            raise InvalidValue(f"{what} can't be stored: {error}") from None
    check_size(len(data), limits, what)
    if type is not Any:
        decode(data, type, what)
    return data


def encodes_as(value: Any, stored: msgspec.Raw) -> bytes | None:
    """The JSON of a value if it is this stored one, which has passed the checks of `encode` and is spared them."""
    with suppress(*UNENCODABLE):
        return data if msgspec.Raw(data := _encode(value)) == stored else None
    return None


def are_alike(value: Any, one: bytes | msgspec.Raw, other: bytes | msgspec.Raw) -> bool:
    """Whether two JSON texts differ only in the order of their fields, and of the lists where `value` has a set."""
    return bool(_faithful(value, decode(one)) == _faithful(value, decode(other)))


def keep_order(value: Any, encoded: bytes, stored: bytes | msgspec.Raw) -> bytes:
    """The stored JSON if it differs from a value's only in the order of its sets, and otherwise the value's."""
    # Any order has the same sum of bytes, which spares nearly all other values the slow walk.
    if len(encoded) != len(stored) or encoded == (old := bytes(stored)) or sum(encoded) != sum(old):
        return encoded
    return old if _encode(_faithful(value, decode(encoded))) == _encode(_faithful(value, decode(old))) else encoded


def _encode_canonical(value: Any) -> bytes:
    data = _encode(value)
    written = msgspec.json.decode(data)
    return _encode_sorted(_faithful(value, written) if data.find(b"[") >= 0 else written)


def _faithful(value: Any, written: Any) -> Any:
    """A value's plain JSON, mended in place: encoders write NaN as null, and a set in one process's hash order."""
    if is_pydantic(type(value)) and value.__pydantic_root_model__:
        value = value.root
    if isinstance(written, dict):
        for name, field in written_fields(value, written):
            written[name] = _faithful(field, written[name])
    elif isinstance(written, list) and isinstance(value, _COLLECTIONS) and len(value) == len(written):
        written[:] = map(_faithful, value, written)
        if isinstance(value, set | frozenset):
            written.sort(key=_rank)
    return value if written is None and isinstance(value, float) and not math.isfinite(value) else written


def written_fields(value: Any, written: dict[str, Any]) -> list[tuple[str, Any]]:
    """Those of an object's fields that its JSON has, under their names there."""
    fields = fields_of(value) or {}
    # A mapping's keys may have become text, but keep their order.
    is_renamed = fields is value and not all(type(name) is str and name in written for name in fields)
    named = zip(written, fields.values(), strict=False) if is_renamed else fields.items()
    return [(name, field) for name, field in named if name in written]


def _rank(item: Any) -> tuple[bool, Any]:
    return (False, item) if isinstance(item, int | float) else (True, _encode_sorted(item))


def plain(value: Any) -> Any:
    """A value that is known to be storable, as plain JSON."""
    return msgspec.json.decode(_encode(value))


def render(value: Any, limits: Limits, what: str) -> str:
    """A value as text for a model, to which NaN and infinity are words like any other."""
    if isinstance(value, str) and value.__class__ is str:
        return clean(value)
    try:
        shown = msgspec.json.decode(encode(value, limits, what=what))
    except InvalidValue:
        repaired = _Walk(limits, what, "spell").repair(value)
        shown = msgspec.json.decode(encode(repaired, limits, what=what))
    return shown if isinstance(shown, str) else json.dumps(shown, ensure_ascii=False)


def check_size(size: int, limits: Limits, what: str) -> None:
    if size > limits.value_bytes:
        raise LimitExceeded(
            f"{what} takes {size:,} bytes, and the limit is {limits.value_bytes:,}. "
            "Keep it in a file and store its path, or raise Limits.value_bytes."
        )


def _may_be_deeper(data: bytes, depth: int) -> bool:
    return len(data) > depth and data.count(b"[") + data.count(b"{") > depth


@dataclasses.dataclass
class _Walk:
    """The slow path: repairs what can be repaired, and names the field of what can't."""

    limits: Limits
    what: str
    non_finite: Literal["refuse", "spell"]

    def repair(self, value: Any, path: str = "$", depth: int = 0) -> Any:
        if isinstance(value, str):
            return clean(value)
        if isinstance(value, float) and not math.isfinite(value):
            if self.non_finite == "refuse":
                raise InvalidValue(f"{self.what} has {value} at `{path}`, which JSON can't hold. Use None or text.")
            return json.dumps(value)
        if is_pydantic(type(value)):
            # Only the model knows how to write its fields.
            return self.repair(_faithful(value, self._encoded(to_plain, value, path)), path, depth)
        fields = fields_of(value)
        if fields is None and not isinstance(value, _COLLECTIONS):
            self._encoded(_encode, value, path)
            return value
        if depth >= self.limits.json_depth:
            raise LimitExceeded(
                f"{self.what} is nested more than {self.limits.json_depth} deep, or holds itself. "
                "Flatten it, or raise Limits.json_depth."
            )
        if fields is not None:
            return {self.repair(k, path): self.repair(v, f"{path}.{k}", depth + 1) for k, v in fields.items()}
        items = [self.repair(item, f"{path}[{index}]", depth + 1) for index, item in enumerate(value)]
        # A set's own order differs from one process to the next.
        return sorted(items, key=_encode) if isinstance(value, set | frozenset) else items

    def _encoded(self, encoder: Callable[[Any], Any], value: Any, path: str) -> Any:
        try:
            return encoder(value)
        except UNENCODABLE as error:
            raise InvalidValue(f"{self.what} can't be stored: {error}, at `{clean(path)}`.") from None


def fields_of(value: Any) -> Mapping[Any, Any] | None:
    """An object's fields under their names in JSON, or None if it isn't one."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, msgspec.Struct):
        config = value.__struct_config__
        items = zip(value.__struct_encode_fields__, msgspec.structs.astuple(value), strict=True)
        tag = {config.tag_field: config.tag} if config.tag_field else {}
        return tag | {name: item for name, item in items if item is not msgspec.UNSET}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if is_pydantic(type(value)):
        names = {name: field.serialization_alias for name, field in type(value).model_fields.items()}
        return {names.get(name) or name: item for name, item in value}
    return None
