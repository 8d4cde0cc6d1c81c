"""Dates and times as EXIF and XMP write them."""

import re
from datetime import UTC, datetime

# EXIF's `2024:05:31 14:30:00` and XMP's `2024-05-31T14:30:00+02:00`, whose seconds are optional.
_TIMESTAMP = re.compile(r"\s*(\d{4})[-:/.](\d\d)[-:/.](\d\d)[T ](\d\d):(\d\d)(?::(\d\d))?", re.ASCII)


def parse_timestamp(date: str | None) -> float | None:
    """Return the seconds since 1970 for an EXIF or XMP date and time, or None if it is incomplete or invalid.

    The time zone is dropped: EXIF mostly lacks it, and the intervals between photos matter more.
    """
    if not (match := _TIMESTAMP.match(date or "")):
        return None
    year, month, day, hour, minute, second = map(int, match.groups("0"))
    try:
        # Some phones count hours from 1 to 24, so that 24:04 is four minutes after the start of the stated day.
        return datetime(year, month, day, 0 if hour == 24 else hour, minute, second, tzinfo=UTC).timestamp()
    except ValueError:
        return None
