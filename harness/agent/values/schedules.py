"""A schedule, as a tool or a host sees it."""

from datetime import datetime
from typing import Literal
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from msgspec import Struct

from perdure.core.errors import InvalidValue

# What a tick does while the work of the last one is unfinished: go after it, or nothing.
OnBusy = Literal["follow_up", "skip"]


class ScheduleRecord(Struct, frozen=True, kw_only=True):
    """A schedule that is still due to fire. It has `cron` or `at`, and `text` is that of the input it submits."""

    id: str
    cron: str | None
    at: datetime | None
    timezone: str
    text: str


def zone_named(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, TypeError, OSError):
        raise InvalidValue(
            f"There is no time zone {name!r}. Give an IANA name, such as 'Europe/Paris'. If it is one, install tzdata."
        ) from None
