"""Lays out how much of a resource the attempts used, against what they asked for.

Places and heights are per cent of the chart's.
"""

from collections import Counter
from typing import NamedTuple

from ..store.task_log import AttemptState
from . import display
from .function_use import Use

BINS = 40
#: One attempt among thousands is often the one that matters.
_LOWEST = 7.0
#: The room beyond the highest value.
_MARGIN = 1.06
_REQUESTS = 4


class Bar(NamedTuple):
    left: float
    bottom: float
    height: float
    state: AttemptState
    title: str


class Request(NamedTuple):
    left: float
    label: str


class Histogram(NamedTuple):
    bars: list[Bar]
    #: The line of each request; or where there is none, the highest value.
    requests: list[Request]
    highest: Request | None
    caption: str


def of(use: Use) -> Histogram | None:
    """Return None if it was never measured."""
    if not use.samples:
        return None
    most, requests = use.most(), use.requests()
    if len(requests) > _REQUESTS:
        requests = [requests[0], requests[-1]]
    scale = _MARGIN * max([most, *requests]) or 1
    lines = [Request(100 * request / scale, use.format(request)) for request in requests]
    caption = use.format(most)
    if len(use.samples) > 1:
        caption = f"median {use.format(use.typical())}, most {caption}"
    highest = None if lines else Request(100 * most / scale, use.format(most))
    return Histogram(_bars(use, scale), lines, highest, caption)


def _bars(use: Use, scale: float) -> list[Bar]:
    step = scale / BINS
    numbers = Counter((int(sample.used / step), sample.state) for sample in use.samples)
    totals = Counter[int]()
    for (place, _), number in numbers.items():
        totals[place] += number
    # Room for the least height of each state that shares a bin with the tallest.
    unit = (100 - 2 * _LOWEST) / max(totals.values())
    bars = []
    for place in sorted(totals):
        amounts = f"{use.format(place * step)} to {use.format((place + 1) * step)}"
        bottom = 0.0
        for state in AttemptState:
            if number := numbers[place, state]:
                height = max(_LOWEST, number * unit)
                title = f"{amounts}: {display.amount(number, 'attempt')} {state}"
                bars.append(Bar(100 * place / BINS, bottom, height, state, title))
                bottom += height
    return bars
