"""Keeps a cluster's secrets out of what is made to be sent to others."""

import json
import shlex
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from typing import Any, TypeVar
from urllib.parse import quote

from ..base import files
from ..base.call_text import one_line, shortened
from ..dashboard.access import Access
from ..net import keys
from ..store.record import Record
from . import terminal

T = TypeVar("T")
HIDDEN = "[hidden]"
#: To hide each `1` or `on` would leave nothing to read, and its gaps would give the value away.
SHORTEST = 4
#: Calls and errors are shortened and quoted, so any run of so many letters of a secret is hidden.
RUN = 8
_LONGEST_LINE = 400


class Excerpt(str):
    """Lines that are searched as one text, since a secret may span several."""

    @classmethod
    def end_of(cls, text: str, lines: int) -> "Excerpt":
        last = terminal.inert_lines(text.rstrip())[-lines:]
        return cls("\n".join(shortened(line, _LONGEST_LINE) for line in last))


def _spellings(secret: str) -> set[str]:
    """Return the ways in which Python, a shell, JSON, a link or a log may write it."""
    return {
        one_line(secret),
        " ".join(terminal.inert_lines(secret)),
        repr(secret)[1:-1],
        shlex.quote(secret).strip("'"),
        json.dumps(secret)[1:-1],
        quote(secret, safe="", errors="replace"),
        *(line.strip() for line in secret.splitlines()),
    }


def _telltales(secret: str) -> Iterator[str]:
    """Yield the texts by which a secret, or a part of it, is recognised."""
    for spelling in _spellings(secret):
        if len(spelling) < SHORTEST:
            continue
        for start in range(max(1, len(spelling) - RUN + 1)):
            yield spelling[start : start + RUN]
        for length in range(SHORTEST - 1, RUN):  # what is left of it beside a cut
            yield f"{spelling[:length]}…"
            yield f"…{spelling[-length:]}"


class Redactor:
    def __init__(self, secrets: Iterable[str], envs: Iterable[Mapping[str, str]] = ()) -> None:
        self._telltales = {telltale for secret in secrets for telltale in _telltales(secret)}
        for env in envs:
            for name, value in env.items():
                if len(value) >= SHORTEST:
                    self._telltales.update(_telltales(value))
                elif value and len(f"{name}={value}") >= SHORTEST:
                    self._telltales.add(f"{name}={value}")
        #: For the start of each telltale, the lengths that are worth comparing.
        self._lengths: dict[str, set[int]] = {}
        for telltale in self._telltales:
            self._lengths.setdefault(telltale[:SHORTEST], set()).add(len(telltale))

    @classmethod
    def of(cls, record: Record) -> "Redactor":
        """Return the one for a cluster's key, its tokens and the values of its `env`."""
        key_lines = (files.read_text(record.folder / keys.KEY) or "").splitlines()
        secrets = ["".join(line for line in key_lines if not line.startswith("-----"))]
        if files.read_text(record.folder / keys.TOKEN):
            secrets += [keys.token(record), Access(record).token]
        groups = [*record.request.pools.values(), record.request.head_job]
        return cls(secrets, [group.env for group in groups if group])

    def line(self, text: str) -> str:
        """Return the text on one line, and without secrets."""
        return self._hidden(one_line(text))

    def _hidden(self, text: str) -> str:
        parts: list[str] = []
        shown_from = 0
        for start, end in self._secret_spans(text.replace("\n", " ")):
            if start > shown_from or not parts:
                parts += [text[shown_from:start], HIDDEN]
            shown_from = max(shown_from, end)
        return "".join(parts) + text[shown_from:]

    def _secret_spans(self, text: str) -> Iterator[tuple[int, int]]:
        for start in range(len(text) - SHORTEST + 1):
            for length in self._lengths.get(text[start : start + SHORTEST], ()):
                if text[start : start + length] in self._telltales:
                    yield start, start + length

    def everywhere(self, value: T) -> T:
        """Return nested lists and named tuples with the secrets hidden in each of their texts."""
        if isinstance(value, Enum):  # its text is our own
            return value
        cleaned: Any = value
        if isinstance(value, Excerpt):
            cleaned = Excerpt(self._hidden(value))
        elif isinstance(value, str):
            cleaned = self.line(value)
        elif isinstance(value, list):
            cleaned = [self.everywhere(item) for item in value]
        elif isinstance(value, tuple):
            make = getattr(value, "_make", tuple)
            cleaned = make(map(self.everywhere, value))
        result: T = cleaned
        return result
