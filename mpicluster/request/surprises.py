"""What a request will do that its author may not expect."""

import os
import re
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from ..base.units import count
from .frozen import GroupRequest, Request
from .values import VARIABLE


def _shell_syntax(text: str) -> str | None:
    """Return what only a shell would expand. A dollar sign alone may be part of a password."""
    for match in VARIABLE.finditer(text):
        if match.start() == 0 or (match[1] or match[2]) in os.environ:
            return match[0]
    return "~" if text.startswith("~/") else None


def _of_group(group: GroupRequest, system: str) -> Iterator[str]:
    for name, text in group.env.items():
        sign = _shell_syntax(text)
        if sign:
            value = re.sub("^~", "$HOME", text)  # a shell leaves a ~ in quotes alone
            line = f'export {name}="{value}"'
            yield (
                f"env: the {sign} in {name} stays text. To have the job's shell expand it, use "
                f"job_extra={shlex.quote(line)}"
            )
    yield from _of_texts(
        {
            "account": [group.account],
            "queue": [rung.queue for rung in group.ladder],
            "interface": [group.interface],
            "launcher": group.launcher,
            f"{system}_extra": group.extra,
        }
    )


def _of_texts(keywords: Mapping[str, Any]) -> Iterator[str]:
    for keyword, texts in keywords.items():
        for text in filter(None, texts):
            sign = _shell_syntax(text)
            if sign and sign != "~":
                name = sign.strip("${}")
                yield (
                    f"{keyword}: the {sign} in {text!r} stays text. For its value, write "
                    f'"{{{{ env.{name} }}}}" in a spec, or os.environ["{name}"] in Python'
                )


def unexpanded(request: Request) -> list[str]:
    """Return a notice for each variable in the request that will stay text."""
    groups = list(request.pools.values())
    if request.head_job:
        groups.append(request.head_job)
    found = [notice for group in groups for notice in _of_group(group, request.system)]
    found += _of_texts({"name": [request.name], "tags": request.tags})
    return list(dict.fromkeys(found))


def _in_words(seconds: int) -> str:
    parts = {"hour": seconds // 3600, "minute": seconds // 60 % 60, "second": seconds % 60}
    return " ".join(count(number, unit) for unit, number in parts.items() if number)


def size(request: Request) -> str:
    """Describe its nodes. The walltime is in words, since 12:00 is twelve minutes to Slurm."""
    parts = []
    for name, pool in request.pools.items():
        nodes = count(pool.nworkers, "node")
        if len(request.pools) > 1:
            nodes += f" of {name}"
        parts.append(f"{nodes} with a walltime of {_in_words(pool.rung(0).walltime)}")
    return ", and ".join(parts)
