"""HTML from a snapshot."""

from collections.abc import Callable, Iterable
from html import escape

from . import display
from .record import Record
from .snapshot import Info


def card(record: Record, snapshot: Callable[[], Info]) -> str:
    return f"<pre>{escape(display.one_line(snapshot()))}</pre>"


def table(infos: Iterable[Info]) -> str:
    return f"<pre>{escape(display.table(infos))}</pre>"
