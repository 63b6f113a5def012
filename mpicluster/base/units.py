"""Memory in bytes and time in seconds, to and from text."""

import math
import re
import time
from datetime import timedelta
from numbers import Real

from ..errors import InvalidRequest

MIB = 2**20
GIB = 2**30
YEAR = 365 * 86400

_NUMBER = r"(?:[0-9]{1,15}(?:\.[0-9]{0,30})?|\.[0-9]{1,30})"
_SECONDS_IN = {
    "ms": 0.001,
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], 3600),
    **dict.fromkeys(["d", "day", "days"], 86400),
}


def parse_memory(value: object) -> int:
    """Return bytes. `16G` and `16GiB` are binary, as in Slurm; `16GB` is decimal, as in Dask."""
    from fractions import Fraction

    size = 0
    if str(value) != "0":  # Slurm's word for all of a node
        match = re.fullmatch(rf"({_NUMBER})\s*([kmgtp])(i?b?)", str(value).strip().lower())
        if not match:
            raise InvalidRequest(f'{value!r} is not an amount of memory with a unit, such as "16G"')
        number, prefix, suffix = match.groups()
        base = 1000 if suffix == "b" else 1024
        size = math.ceil(Fraction(number) * base ** ("kmgtp".index(prefix) + 1))
    if size == 0:
        raise InvalidRequest("must be more than zero; leave it out to get all that is allowed")
    return size


def mebibytes(size: int) -> int:
    """Return the bytes as MiB, rounded up so that a request never falls short."""
    return -(-size // MIB)


def format_memory(size: float) -> str:
    is_round = size % (GIB // 2) == 0
    if size % MIB == 0 and not is_round and size < 10 * GIB:
        return f"{size // MIB:.0f}M"  # a request such as 1500M, as it was typed
    for unit, scale in (("T", 2**40), ("G", GIB), ("M", MIB)):
        if size >= scale:
            return f"{size / scale:.1f}".removesuffix(".0") + unit
    return f"{math.ceil(size / 1024)}K"


def _seconds_with_units(value: object) -> float | None:
    if isinstance(value, timedelta):
        return value.total_seconds()
    text = str(value).strip().lower()
    if not re.fullmatch(rf"(?:{_NUMBER}\s*[a-z]+\s*)+", text):
        return None
    parts = re.findall(rf"({_NUMBER})\s*([a-z]+)", text)
    if any(unit not in _SECONDS_IN for _, unit in parts):
        return None
    return sum(float(number) * _SECONDS_IN[unit] for number, unit in parts)


def clock_seconds(text: str) -> int | None:
    """Read one of Slurm's forms: M, M:S, H:M:S, D-H, D-H:M and D-H:M:S. None for other text."""
    match = re.fullmatch(r"(?:([0-9]{1,9})-)?([0-9]{1,9}(?::[0-9]{1,9}){0,2})", text.strip())
    if not match:
        return None
    days = match[1]
    fields = [int(field) for field in match[2].split(":")]
    scales = (3600, 60, 1) if days is not None or len(fields) == 3 else (60, 1)
    return int(days or 0) * 86400 + sum(f * s for f, s in zip(fields, scales, strict=False))


def _plausible(seconds: float) -> float:
    if seconds <= 0:
        raise InvalidRequest("must be more than zero")
    if seconds > 10 * YEAR:
        raise InvalidRequest("must not be more than ten years")
    return seconds


def parse_walltime(value: object) -> int:
    """Return whole seconds. A bare number is minutes."""
    seconds = _seconds_with_units(value)
    if seconds is None:
        bare = re.fullmatch(_NUMBER, str(value).strip())
        seconds = float(bare[0]) * 60 if bare else clock_seconds(str(value))
    if seconds is None:
        raise InvalidRequest(f'{value!r} is not a time such as "01:30:00", "90m" or "2-00"')
    return max(1, math.ceil(round(_plausible(seconds), 3)))  # 1.1 * 3600 is just above 3960


def parse_duration(value: object) -> float:
    """Return seconds. It needs a unit: a bare number is seconds to Dask, and minutes to Slurm."""
    seconds = _seconds_with_units(value)
    if seconds is None and str(value).count(":") == 2:
        seconds = clock_seconds(str(value))
    if seconds is None:
        raise InvalidRequest(f'{value!r} is not a time with a unit, such as "30s", "15m" or "2h"')
    return _plausible(seconds)


def parse_timeout(value: object) -> float:
    """Return seconds. A bare number is seconds, and None is for ever."""
    if value is None:
        return math.inf
    seconds = _seconds_with_units(value)
    if seconds is not None:
        return seconds
    is_nan = value != value
    is_number = isinstance(value, Real) and not isinstance(value, bool) and not is_nan
    if is_number or re.fullmatch(_NUMBER, str(value)):
        return float(str(value))
    return parse_duration(value)


def format_clock(seconds: float) -> str:
    """`3:07` or `12:00:00`, for people."""
    hours, rest = divmod(max(0, int(seconds)), 3600)
    minutes, rest = divmod(rest, 60)
    return f"{hours}:{minutes:02}:{rest:02}" if hours else f"{minutes}:{rest:02}"


def format_time_of_day(moment: float) -> str:
    """`14:05`, with the date if it is not today."""
    then = time.localtime(moment)
    is_today = then[:3] == time.localtime()[:3]
    return time.strftime("%H:%M" if is_today else "%Y-%m-%d %H:%M", then)


def format_hms(seconds: int) -> str:
    """`00:03:07` or `48:00:00`, which every batch system that takes colons reads alike."""
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"
