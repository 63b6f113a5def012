"""Text that is laid out for a terminal, and that a terminal does not obey."""

import re
from collections.abc import Collection, Iterable, Sequence
from itertools import repeat

from ..base.call_text import one_line

#: Colours, moves of the cursor and titles, which programs write into their logs.
_SEQUENCE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)")
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_LABEL_WIDTH, _WIDE = 13, 50


def inert_output(text: str) -> str:
    """Return a program's output without its escape sequences. Its progress bars still work."""
    return _CONTROL.sub("?", _SEQUENCE.sub("", text))


def inert_lines(text: str) -> list[str]:
    """Return the lines of a message, with nothing in them that a terminal would obey."""
    return [one_line(line) for line in inert_output(text).splitlines()]


def labelled(rows: Iterable[tuple[str, object]]) -> list[str]:
    """Return a line of `label: value` for each row that has a value."""
    return [
        f"{label + ':':<{_LABEL_WIDTH}}{one_line(str(value))}" for label, value in rows if value
    ]


def _width(texts: Sequence[str]) -> int:
    """A few long cells stay whole, and shift only their own rows."""
    lengths = sorted(map(len, texts))
    limit = max(_WIDE, lengths[len(lengths) * 9 // 10])
    return max(length for length in set(lengths) if length <= limit)


def aligned(
    titles: Sequence[str], rows: Sequence[Sequence[str]], *, to_the_right: Collection[str] = ()
) -> list[str]:
    """Return the lines of a table, without the columns that are empty."""
    columns = []
    for title, cells in zip(titles, zip(*rows, strict=True), strict=False):
        if not any(cells):
            continue
        texts = [title, *cells]
        if not "".join(cells).isprintable():  # far quicker than a look at each
            texts = list(map(one_line, texts))
        pad = str.rjust if title in to_the_right else str.ljust
        columns.append(map(pad, texts, repeat(_width(texts))))
    return ["  ".join(cells).rstrip() for cells in zip(*columns, strict=True)]
