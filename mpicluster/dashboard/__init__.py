"""The way to the head's dashboard from the login host."""

from ..record import Record


def link(record: Record) -> str | None:
    return None
