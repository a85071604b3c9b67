"""pydantic-ai's tools as Perdure's."""

import inspect
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, cast

import pydantic_ai
from pydantic_ai.models.test import TestModel
from pydantic_core import PydanticSerializationError

from perdure.agent.calls.context import TaskContext
from perdure.agent.calls.invocation import on_thread
from perdure.agent.definitions.context import Context
from perdure.agent.definitions.tool import Tool, ToolOptions
from perdure.agent.values.made_up import may_vary
from perdure.agent.values.results import ToolOutput
from perdure.agent.values.signatures import signature_from_schema, type_hints
from perdure.core.steps import called
from perdure.integrations.pydantic_ai.messages import shown_result
from perdure.storage.errors import PerdureError
from perdure.storage.records import task_number


def converted(foreign: Any, options: ToolOptions) -> Tool[..., Any]:
    if not isinstance(foreign, pydantic_ai.Tool):
        raise TypeError(f"as_tool takes a pydantic-ai Tool, not a {type(foreign).__name__}. Convert each of its tools.")
    if foreign.prepare is not None:
        raise ValueError(
            f"Tool {foreign.name} has a `prepare` function, which only a pydantic-ai run calls. "
            "Drop it, or keep the whole agent with durable_agent()."
        )
    schema, definition = foreign.function_schema, foreign.tool_def
    own: ToolOptions = {
        "name": foreign.name,
        "description": foreign.description,
        "approval": foreign.requires_approval,
        "timeout": foreign.timeout,
        "alone": foreign.sequential,
    }
    options = own | options

    def typed(arguments: dict[str, Any]) -> Any:
        """The validated arguments in the shape of their JSON, where the fields of a lone model stand at the top."""
        validated = schema.validator.validate_python(arguments)
        return validated[schema.single_arg_name] if schema.single_arg_name else validated

    async def run(ctx: Context[Any], arguments: dict[str, Any]) -> Any:
        def on_our_thread(*args: Any, **kwargs: Any) -> Any:
            # Unlike pydantic-ai's, it keeps the store locked and the call's slot taken for as long as it lives.
            return on_thread(cast(TaskContext, ctx)._job, foreign.name, partial(schema.function, *args, **kwargs))

        caller = schema if schema.is_async else replace(schema, function=on_our_thread, is_async=True)
        call = cast(TaskContext, ctx)._call
        given = call.state.restored(typed(arguments)) if call else typed(arguments)
        given = {schema.single_arg_name: given} if schema.single_arg_name else given
        context = pydantic_ai.RunContext(
            deps=_deps_of(ctx),
            model=TestModel(),
            usage=pydantic_ai.RunUsage(),
            tool_name=foreign.name,
            tool_call_id=ctx.call_id,
            tool_call_approved=options["approval"] is True,
            run_id=ctx.run_id,
            # A tool may build its key from this, since some servers use the same call ids in each reply.
            run_step=task_number(ctx.task_id),
            conversation_id=ctx.conversation_id,
        )
        try:
            if foreign.args_validator is not None:
                await called(partial(foreign.args_validator, context, **given))
            value = await caller.call(given, context)
        except (pydantic_ai.ModelRetry, pydantic_ai.ToolFailed) as refusal:
            return ToolOutput(refusal.message, is_error=True)
        if isinstance(value, pydantic_ai.ToolReturn | pydantic_ai.BinaryContent):
            # As an error of the tool, this would hide from the model that the call has had its effect.
            with suppress(PydanticSerializationError):
                return ToolOutput(shown_result(value))
        return value

    signature = signature_from_schema(definition.parameters_json_schema, schema.validator.validate_python)
    return Tool(run, replace(signature, varies=_varies(schema), typed=typed), **options)


def _varies(schema: Any) -> bool:
    try:
        hints = type_hints(schema.function)
    except TypeError:
        return True
    parameters = list(inspect.signature(schema.function).parameters.values())[schema.takes_ctx :]
    return any(may_vary(hints.get(each.name)) or may_vary(each.default) for each in parameters)


def _deps_of(ctx: Context[Any]) -> Any:
    """None without a lifespan, as in a pydantic-ai run that was given none."""
    try:
        return ctx.deps
    except PerdureError:
        return None
