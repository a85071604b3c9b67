"""pydantic's constraints on a parameter. msgspec would pass over them, so such a parameter is pydantic's to check."""

import types
import typing
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec

from perdure.core.values import is_field, is_pydantic, within

_BOUNDS = ("gt", "ge", "lt", "le", "multiple_of")
_OF_TEXT = ("min_length", "max_length", "pattern")
# pydantic accepts these, and then fails on every value.
_SENSELESS: dict[Any, tuple[str, ...]] = {
    str: _BOUNDS,
    **dict.fromkeys((int, float, bool), _OF_TEXT),
    **dict.fromkeys((list, set, frozenset, tuple, dict), (*_BOUNDS, "pattern")),
}
_BOUNDS_IN_TIME = {"gt": "after", "ge": "not before", "lt": "before", "le": "not after"}
_TYPE_MARKS = ("__get_pydantic_core_schema__", "__pydantic_validator__")


def rules_in(extra: Any) -> list[Any]:
    """What one of `Annotated`'s extras asks of a value: for a `Field`, without its default and its description."""
    if not is_field(extra):
        return [extra]
    import pydantic

    return [*extra.metadata, *([pydantic.Field(discriminator=extra.discriminator)] if extra.discriminator else [])]


def has_constraints(annotation: Any) -> bool:
    """Whether it has any, at any depth, that no pydantic model in it already enforces."""
    return any(map(_is_constraint, within(annotation, set())))


def _is_constraint(part: Any) -> bool:
    if is_field(part):
        return bool(part.metadata or part.discriminator)
    if isinstance(part, type):
        return not is_pydantic(part) and any(hasattr(part, name) for name in _TYPE_MARKS)
    roots = {cls.__module__.partition(".")[0] for cls in type(part).__mro__}
    return not roots.isdisjoint({"pydantic", "annotated_types"}) or hasattr(part, "__get_pydantic_core_schema__")


def checker_of(annotation: Any) -> Any:
    """A model whose `root` is a value that meets the constraints. Raises `TypeError` if one can't be enforced."""
    import pydantic

    for part in within(annotation, set()):
        if isinstance(part, msgspec.Meta) and part != msgspec.Meta(description=part.description):
            raise TypeError("it mixes pydantic's constraints with msgspec.Meta. Use only one of the two")
        if isinstance(part, type) and issubclass(part, msgspec.Struct):
            raise TypeError(f"pydantic can't read the Struct {part.__name__}. Use msgspec.Meta instead")
        if type(part).__name__ == "Timezone":
            raise TypeError("pydantic passes over Timezone. Use AwareDatetime or NaiveDatetime")
        if typing.get_origin(part) is Annotated:
            _check_sense(*typing.get_args(part))
    try:

        class Checker(pydantic.RootModel[annotation]):
            # As strict as any other parameter. A model within it keeps its own rules.
            model_config = pydantic.ConfigDict(strict=True)

            @classmethod
            def model_validate_json(cls, json_data: Any, **options: Any) -> Any:
                try:
                    return super().model_validate_json(json_data, **options)
                except pydantic.ValidationError as error:
                    raise ValueError("; ".join(map(_in_brief, error.errors()))) from None

        Checker.model_json_schema()
    except Exception as error:
        raise TypeError(str(error).partition("\n\n")[0]) from None
    return Checker


def _check_sense(base: Any, *metadata: Any) -> None:
    is_union = typing.get_origin(base) in (typing.Union, types.UnionType)
    for choice in typing.get_args(base) if is_union else [base]:
        kind = typing.get_origin(choice) or choice
        for name in _SENSELESS.get(kind, ()):
            if _values_of(name, metadata):
                raise TypeError(f"{name} doesn't apply to {kind.__name__}")


def _values_of(name: str, metadata: Sequence[Any]) -> list[Any]:
    rules = [rule for each in metadata for rule in rules_in(each)]
    return [value for rule in rules if (value := getattr(rule, name, None)) is not None]


def bounds_in_words(metadata: Sequence[Any]) -> list[str]:
    """The bounds on a date or a time, for which JSON Schema has no keywords."""
    return [
        f"Must be {words} {bound.isoformat()}."
        for name, words in _BOUNDS_IN_TIME.items()
        for bound in _values_of(name, metadata)
        if hasattr(bound, "isoformat")
    ]


def _in_brief(error: Any) -> str:
    return f"{error['msg']} (in {'.'.join(map(str, error['loc']))})" if error["loc"] else str(error["msg"])
