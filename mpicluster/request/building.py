"""Makes the request from checked keywords: its pools, their ladders, and the place of the head."""

import re
from collections.abc import Mapping
from typing import Any

from .. import batch
from ..base.units import GIB, YEAR, count
from ..errors import InvalidOption
from . import options
from .frozen import DEFAULT_POOL, GroupRequest, Request, Resources

DEFAULT_RETRIES = 5
#: Added to the head's own job for each attempt, since it runs while its groups are queued.
QUEUE_ALLOWANCE = 3600
#: Where `build` finds the configured `head_options`, which do not by themselves ask for a job.
HEAD_DEFAULTS = "configured head_options"


def _rung(values: dict[str, Any]) -> Resources:
    if isinstance(values.get("gpus"), tuple):
        values["gpu_type"], values["gpus"] = values["gpus"]
    return Resources(**values)


def _group(values: Mapping[str, Any], path: tuple[str, ...]) -> GroupRequest:
    lists = {key: values[key] for key in options.LADDERS if key in values}
    length = max(map(len, lists.values()), default=1)
    ladder = tuple(
        _rung({key: items[min(k, len(items) - 1)] for key, items in lists.items()})
        for k in range(length)
    )
    fields = {key: values[key] for key in GroupRequest._fields if values.get(key) is not None}
    fields["forbids_retries"] = fields.get("max_retries") == 0
    if length > 1:
        fields.setdefault("max_retries", max(DEFAULT_RETRIES, length - 1))
    group = GroupRequest(ladder, **fields)
    for rung in ladder:
        cpus = rung.cpus_per_task
        if cpus and isinstance(group.processes, int) and group.processes > cpus:
            raise InvalidOption(
                f"processes={group.processes} cannot share {count(cpus, 'CPU')}: "
                "raise cpus_per_task",
                (*path, "processes"),
            )
    return group


def _pools(values: Mapping[str, Any], system: str) -> dict[str, GroupRequest]:
    pools = {}
    for name, given in values.get("pools", {}).items():
        path = ("pools", str(name))
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]{0,39}", name):
            message = f"pools: {name!r} is not a name of up to 40 letters, digits and ._-"
            raise InvalidOption(message, path)
        if not isinstance(given, Mapping | None):
            raise InvalidOption(f"pools.{name}: must be a mapping, not {given!r}", path)
        own = options.parse(given or {}, options.GROUP_OPTIONS, system, path=path)
        pools[name] = _group({**values, **own}, path)
    return pools or {DEFAULT_POOL: _group(values, ())}


def _head_job(
    system: str,
    values: Mapping[str, Any],
    pools: Mapping[str, GroupRequest],
    own: Mapping[str, Any],
) -> GroupRequest:
    for key in own.keys() & options.LADDERS:
        if len(set(own[key])) > 1:
            message = f"head_options.{key}: takes one value, as the head is never retried"
            raise InvalidOption(message, ("head_options", key))
    walltime = max(
        pool.total_walltime() + (pool.max_retries + 1) * QUEUE_ALLOWANCE for pool in pools.values()
    )
    first = next(iter(pools.values()))
    inherited = {key: values[key] for key in values.keys() & options.HEAD_OPTIONS}
    small = {
        "cpus_per_task": (1,),
        "memory": (2 * GIB,),
        "gpus": (None,),
        "exclusive": False,
        "extra": batch.get(system).without_size(values.get("extra", first.extra)),
        "walltime": (min(walltime, YEAR),),
        "queue": values.get("queue", (first.rung(0).queue,))[:1],
        "account": values.get("account") or first.account,
    }
    own = {key: value[:1] if key in options.LADDERS else value for key, value in own.items()}
    return _group({**inherited, **small, **own}, ("head_options",))


def build(system: str, values: Mapping[str, Any]) -> Request:
    """Return the request for the values that `options.parse` gave."""
    pools = _pools(values, system)
    cannot_share = bool(values.get("pools")) or values.get("nworkers") == 0
    outlives_groups = any(
        pool.max_retries or any(rung.tasks_max for rung in pool.ladder) for pool in pools.values()
    )
    own = options.parse(
        values.get("head_options", {}), options.HEAD_OPTIONS, system, path=("head_options",)
    )
    head = values.get("head")
    if head is None:
        head = "job" if cannot_share or outlives_groups or own else "shared"
    if head == "shared" and (cannot_share or own):
        raise InvalidOption(
            'head: "shared" lives in the one first group, so it cannot go with pools, nworkers=0 '
            'or head_options; use "job" or "here"',
            ("head",),
        )
    own = {**values.get(HEAD_DEFAULTS, {}), **own}
    plain = ("name", "tags", "after", "tls", "grace", "idle_timeout")
    return Request(
        system=system,
        pools=pools,
        head=head,
        head_job=None if head == "shared" else _head_job(system, values, pools=pools, own=own),
        head_walltime_is_default=head != "shared" and "walltime" not in own,
        **{key: values[key] for key in plain if key in values},
    )
