"""Decoding a task's input or a signal, so that a rerun gets the ids and times that its type made up the first time."""

from contextlib import suppress
from functools import lru_cache
from typing import Any

import msgspec

from perdure.agent.values import made_up
from perdure.core import values
from perdure.core.job import Job
from perdure.storage.records import encode_record

_may_vary = lru_cache(maxsize=1024)(made_up.may_vary)


async def as_before(job: Job, step: str, value: Any, data: bytes | msgspec.Raw, type: Any) -> Any:
    """A value that was just decoded from this data, with what was made up for it before, which a step keeps."""
    if not _may_vary(type):
        return value
    given, again, stored = values.decode(data), value, job.steps.get(step)
    if stored:
        earlier, notes = values.decode(stored)
        # A migration has the last word on whatever it sets.
        if notes := made_up.still_valid(notes, earlier, given):
            value = made_up.put_back(value, notes, strict=False)
    # A validator may refuse now what it has just passed.
    with suppress(Exception):
        again = values.decode(data, type)
    if notes := made_up.notes_on(value, again, given):
        if (body := encode_record([given, notes])) != stored:
            with job.commit() as commit:
                commit.put_step(job.id, step, body)
        await job.stored()
    return value
