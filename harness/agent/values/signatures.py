"""What a function's annotations and docstring say about calling it with JSON."""

import contextlib
import inspect
import sys
import typing
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import msgspec

from perdure.agent.values import constraints, made_up
from perdure.agent.values.leniency import in_one_spelling
from perdure.agent.values.meanings import meant, plainly
from perdure.agent.values.schemas import schema_of
from perdure.core import values
from perdure.core.errors import InvalidValue
from perdure.core.limits import Limits


class Injected:
    """The base of `Context`: a first parameter of such a type is the harness's to fill, not the model's."""

    __slots__ = ()


@dataclass(frozen=True)
class Signature:
    description: str
    parameters: dict[str, Any]
    # From JSON arguments to keyword arguments, or `InvalidValue` naming the field.
    decode: Callable[[bytes | msgspec.Raw], dict[str, Any]]
    takes_context: bool
    names: tuple[str, ...] = ()
    returns: Any = Any
    # Whether two decodings of the same arguments may differ.
    varies: bool = False
    # Of a function that takes plain JSON and decodes that itself: how it does.
    typed: Callable[[dict[str, Any]], Any] | None = None
    # The arguments that don't make it another call, such as how long it may take.
    incidental: tuple[str, ...] = ()

    def meaning(self, arguments: msgspec.Raw, filled: bool = False) -> Any:
        """Arguments as JSON in one spelling: as the function gets them, less defaults, and with 5 for 5.0."""
        given = values.decode(arguments)
        if not isinstance(given, dict):
            return given
        given = {name: value for name, value in given.items() if name not in self.incidental}
        known = self.parameters.get("properties", {})
        defaults = {
            name: each["default"] for name, each in known.items() if isinstance(each, dict) and "default" in each
        }
        # A default counts in its schema's spelling, and in the one that it has once it is decoded.
        written, respelled = given, defaults
        if self.names:
            with contextlib.suppress(Exception):  # They may not have been repaired yet.
                given = self._meant(written, filled)
                if spelled_out := {name: defaults[name] for name in written.keys() & defaults.keys()}:
                    respelled = self._meant(written | spelled_out, filled)
        else:
            with contextlib.suppress(Exception):  # The schema is another program's, and may be malformed.
                given = in_one_spelling(given, self.parameters, self.parameters)
        return {
            name: plainly(value)
            for name, value in given.items()
            if name not in defaults or (name in written and value not in (defaults[name], respelled.get(name, ...)))
        }

    def _meant(self, given: dict[str, Any], filled: bool) -> Any:
        data = msgspec.json.encode(given)
        decoded = self.decode(data)
        return values.plain(meant(decoded, self.decode(data) if self.varies else decoded, given, filled))


def type_hints(function: Callable[..., Any]) -> dict[str, Any]:
    """A function's annotations. Those in quotes may name things local to the code that defines the tool."""
    target = getattr(function, "func", function)
    if not inspect.isroutine(target):
        target = type(target).__call__
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith("perdure.agent."):
        frame = frame.f_back
    try:
        try:
            return typing.get_type_hints(target, include_extras=True)
        except NameError:
            return typing.get_type_hints(target, localns=dict(frame.f_locals), include_extras=True)
    except NameError as error:
        raise TypeError(f"The annotations of {target.__name__} can't be read: {error}. Import it first.") from None


def takes_context(function: Callable[..., Any], hints: dict[str, Any]) -> bool:
    first = next(iter(inspect.signature(function).parameters), "")
    return _is_context(hints.get(first)) or (first == "ctx" and first not in hints)


@dataclass(frozen=True)
class WithContext:
    """A hook or a predicate that takes a `Context` before its usual arguments."""

    function: Callable[..., Any]

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)


def marked(function: Callable[..., Any], usual: int) -> Callable[..., Any]:
    """A hook, wrapped if it takes a `Context`. One that fits its `usual` number of arguments takes none."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return function
    try:
        signature.bind(*range(usual))
    except TypeError:
        return WithContext(function) if takes_context(function, type_hints(function)) else function
    return function


def _is_context(annotation: object) -> bool:
    named = typing.get_origin(annotation) or annotation
    return isinstance(named, type) and issubclass(named, Injected)


def signature_of(function: Callable[..., Any], name: str) -> Signature:
    import docstring_parser  # Only code that defines tools pays for this import.

    hints = type_hints(function)
    injected = takes_context(function, hints)
    # What a partial has fixed, such as a key, is neither shown to the model nor the model's to change.
    fixed = function.keywords if isinstance(function, partial) else {}
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name not in fixed][injected:]
    if parameters and parameters[0].name in ("self", "cls") and parameters[0].name not in hints:
        raise TypeError(f"Tool {name} is a method, so it needs its object. Write tool(instance.{name}) instead.")
    read: list[_Parameter] = []
    for parameter in parameters:
        annotation = hints.get(parameter.name, Any)
        if _is_context(annotation):
            raise TypeError(f"Tool {name}: the Context parameter {parameter.name!r} must come first.")
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise TypeError(f"Tool {name}: a model passes arguments by name, so it can't fill `{parameter}`.")
        try:
            read.append(_Parameter(parameter, annotation))
        except TypeError as error:
            raise TypeError(f"Tool {name}: a constraint on `{parameter.name}` can't be enforced: {error}.") from None
    fields: list[Any] = [(each.name, each.type, *([] if each.is_required else [msgspec.UNSET])) for each in read]
    try:
        arguments = msgspec.defstruct("Arguments", fields, kw_only=True, forbid_unknown_fields=True)
        schema = schema_of(arguments)
    except TypeError as error:
        raise TypeError(f"Tool {name} has a parameter that JSON can't carry: {error}") from None
    except NameError as error:
        raise TypeError(f"The annotations of {name} can't be read: {error}. Define it in a module's body.") from None

    docstring = docstring_parser.parse(inspect.getdoc(getattr(function, "func", function)) or "")
    notes = {note.arg_name: note.description for note in docstring.params}
    for each in read:
        each.describe(schema["properties"][each.name], notes.get(each.name))
    uses_pydantic = [each for each in read if each.field is not None or each.is_checked]

    def decode(data: bytes | msgspec.Raw) -> dict[str, Any]:
        given = msgspec.structs.asdict(values.decode(data, arguments, "An argument"))
        for each in uses_pydantic:
            given[each.name] = each.argument(given[each.name])
        return {key: value for key, value in given.items() if value is not msgspec.UNSET}

    description = "\n\n".join(filter(None, [docstring.short_description, docstring.long_description]))
    names = tuple(parameter.name for parameter in parameters)
    varies = any(made_up.may_vary(each.type) or made_up.may_vary(each.field) for each in read)
    return Signature(description, schema, decode, injected, names, hints.get("return", Any), varies)


class _Parameter:
    """A parameter, with all that its annotation and its default say of it, in our spelling or in pydantic's."""

    def __init__(self, parameter: inspect.Parameter, annotation: Any) -> None:
        self.name = parameter.name
        base, *extras = typing.get_args(annotation) if typing.get_origin(annotation) is Annotated else [annotation]
        self._default = parameter.default
        if values.is_field(self._default):
            extras.append(self._default)
            self._default = parameter.empty
        fields = list(filter(values.is_field, extras))
        # Python knows nothing of a default that a `Field` holds, so that one is ours to pass.
        defaulting = [field for field in fields if not field.is_required() and self._default is parameter.empty]
        self.field = defaulting[-1] if defaulting else None
        self.is_required = self._default is parameter.empty and self.field is None
        if self.field is not None and self.field.default_factory is None:
            self._default = self.field.default
        notes = [each if isinstance(each, str) else getattr(each, "description", None) for each in extras]
        self._description = next(filter(None, reversed(notes)), None)
        self._bounds = constraints.bounds_in_words(extras)
        rules = [rule for each in extras if not isinstance(each, str) for rule in constraints.rules_in(each)]
        self.type: Any = Annotated[(base, *rules)] if rules else base
        self.is_checked = constraints.has_constraints(self.type)
        if self.is_checked:
            self.type = constraints.checker_of(self.type)

    def describe(self, schema: dict[str, Any], note: str | None) -> None:
        """Add to its schema what the type alone doesn't say. `note` is what the docstring says of it."""
        if description := " ".join(filter(None, [note or self._description, *self._bounds])):
            schema["description"] = description
        if self._default is not inspect.Parameter.empty:
            with contextlib.suppress(InvalidValue):  # A sentinel, or infinity: the function still applies it.
                schema["default"] = values.decode(values.encode(self._default, Limits(), canonical=True))

    def argument(self, decoded: Any) -> Any:
        """What the function is passed. One that stays `UNSET` is left out, so that its own default applies."""
        if decoded is msgspec.UNSET:
            return decoded if self.field is None else self.field.get_default(call_default_factory=True)
        return decoded.root if self.is_checked else decoded


def signature_from_schema(parameters: dict[str, Any], validate: Callable[[dict[str, Any]], object]) -> Signature:
    def decode(data: bytes | msgspec.Raw) -> dict[str, Any]:
        arguments = values.decode(data, dict[str, Any], "The arguments")
        try:
            validate(arguments)
        except ValueError as error:
            raise InvalidValue(str(error)) from None
        return {"arguments": arguments}

    return Signature("", parameters, decode, takes_context=True)
