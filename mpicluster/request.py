"""What the user asked for: validated, frozen, and stored in cluster.json."""

import re
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from . import options
from .errors import InvalidOption
from .units import GIB, YEAR, count, format_hms, format_memory

DEFAULT_POOL = "default"
DEFAULT_RETRIES = 5
#: Added to the head's own job for each attempt, since it runs while its groups are queued.
QUEUE_ALLOWANCE = 3600
#: Where `build` finds the configured `head_options`, which do not by themselves ask for a job.
HEAD_DEFAULTS = "configured head_options"


def pool_resource(pool: str) -> str:
    """The Dask resource that a pool's workers have, and its tasks need."""
    return f"mpicluster-pool-{pool}"


class Resources(NamedTuple):
    """One rung of a ladder. Memory is bytes per node, and walltime is seconds."""

    cpus_per_task: int | None = None
    memory: int | None = None
    walltime: int = 3600
    queue: str | None = None
    gpus: int | None = None
    tasks_max: int | None = None

    def needs_same_job(self, other: "Resources") -> bool:
        return self._replace(tasks_max=None) == other._replace(tasks_max=None)

    def texts(self) -> dict[str, str]:
        shown = self._asdict() | {
            "memory": self.memory and format_memory(self.memory),
            "walltime": format_hms(self.walltime),
        }
        return {key: str(value) for key, value in shown.items() if value is not None}

    def __str__(self) -> str:
        return " ".join(f"{key}={text}" for key, text in self.texts().items())


class GroupRequest(NamedTuple):
    """What each job of a pool asks for."""

    ladder: tuple[Resources, ...] = (Resources(),)
    max_retries: int = 0
    nworkers: int = 1
    processes: int | str = 1
    account: str | None = None
    extra: tuple[str, ...] = ()
    skip_directives: tuple[str, ...] = ()
    job_extra: tuple[str, ...] = ()
    exclusive: bool | None = None
    interface: str | None = None
    python: str = sys.executable
    launcher: tuple[str, ...] = ()
    template: str | None = None
    env: Mapping[str, str] = {}

    def rung(self, index: int) -> Resources:
        return self.ladder[min(index, len(self.ladder) - 1)]

    def total_walltime(self) -> int:
        listed = self.ladder[: self.max_retries + 1]
        repeats = self.max_retries + 1 - len(listed)
        return sum(rung.walltime for rung in listed) + repeats * listed[-1].walltime


class Request(NamedTuple):
    system: str
    pools: Mapping[str, GroupRequest]
    name: str = "dask_job"
    tags: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    tls: bool = True
    grace: float | None = 900
    idle_timeout: float | None = None
    head: str = "shared"
    #: The head's own job, unless it shares the first group's.
    head_job: GroupRequest | None = None
    #: The head's walltime was not given, so it may be cut to its queue's limit.
    head_walltime_is_default: bool = False

    def to_json(self) -> dict[str, Any]:
        return self._asdict() | {
            "pools": {name: _group_to_json(pool) for name, pool in self.pools.items()},
            "head_job": self.head_job and _group_to_json(self.head_job),
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Request":
        fields = with_tuples(stored)
        fields["pools"] = {name: _group_from_json(pool) for name, pool in stored["pools"].items()}
        fields["head_job"] = stored["head_job"] and _group_from_json(stored["head_job"])
        return cls(**fields)

    def differences(self, other: "Request") -> list[str]:
        """The keywords whose values differ."""
        if self.pools.keys() != other.pools.keys():
            return ["pools"]
        pairs: list[tuple[Any, Any]] = [(self, other)]
        for name, pool in self.pools.items():
            pairs.append((pool, other.pools[name]))
            rungs = range(max(len(pool.ladder), len(other.pools[name].ladder)))
            pairs += [(pool.rung(k), other.pools[name].rung(k)) for k in rungs]
        keys = {key for a, b in pairs for key in a._fields if getattr(a, key) != getattr(b, key)}
        shown = keys - {"pools", "ladder", "head_job", "head_walltime_is_default"}
        typed = [f"{self.system}_extra" if key == "extra" else key for key in shown]
        return sorted(typed) or (["head_options"] if keys else [])


def with_tuples(stored: Mapping[str, Any]) -> dict[str, Any]:
    return {key: tuple(v) if isinstance(v, list) else v for key, v in stored.items()}


def _group_to_json(group: GroupRequest) -> dict[str, Any]:
    return group._asdict() | {"ladder": [rung._asdict() for rung in group.ladder]}


def _group_from_json(stored: Mapping[str, Any]) -> GroupRequest:
    fields = with_tuples(stored)
    fields["ladder"] = tuple(Resources(**rung) for rung in stored["ladder"])
    return GroupRequest(**fields)


def _group(values: Mapping[str, Any], path: tuple[str, ...]) -> GroupRequest:
    lists = {key: values[key] for key in options.LADDERS if key in values}
    length = max(map(len, lists.values()), default=1)
    ladder = tuple(
        Resources(**{key: items[min(k, len(items) - 1)] for key, items in lists.items()})
        for k in range(length)
    )
    fields = {key: values[key] for key in GroupRequest._fields if values.get(key) is not None}
    fields.setdefault("max_retries", max(DEFAULT_RETRIES, length - 1) if length > 1 else 0)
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
        own = options.parse(given or {}, options.GROUP_OPTIONS, system, path)
        pools[name] = _group({**values, **own}, path)
    return pools or {DEFAULT_POOL: _group(values, ())}


def _head_job(
    values: Mapping[str, Any], pools: Mapping[str, GroupRequest], own: Mapping[str, Any]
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
        "walltime": (min(walltime, YEAR),),
        "queue": values.get("queue", (first.rung(0).queue,))[:1],
        "account": values.get("account") or first.account,
    }
    own = {key: value[:1] if key in options.LADDERS else value for key, value in own.items()}
    return _group({**inherited, **small, **own}, ("head_options",))


def build(system: str, values: Mapping[str, Any]) -> Request:
    """From what `options.parse` returned."""
    pools = _pools(values, system)
    cannot_share = bool(values.get("pools")) or values.get("nworkers") == 0
    outlives_groups = any(
        pool.max_retries or any(rung.tasks_max for rung in pool.ladder) for pool in pools.values()
    )
    own = options.parse(
        values.get("head_options", {}), options.HEAD_OPTIONS, system, ("head_options",)
    )
    head = values.get("head") or ("job" if cannot_share or outlives_groups or own else "shared")
    if head == "shared" and (cannot_share or own):
        raise InvalidOption(
            'head: "shared" lives in the one first group, so it cannot go with pools, nworkers=0 '
            'or head_options; use "job" or "here"',
            ("head",),
        )
    own = {**values.get(HEAD_DEFAULTS, {}), **own}
    plain = ("name", "tags", "after", "tls", "grace", "idle_timeout")
    return Request(
        system,
        pools,
        head=head,
        head_job=None if head == "shared" else _head_job(values, pools, own),
        head_walltime_is_default=head != "shared" and "walltime" not in own,
        **{key: values[key] for key in plain if key in values},
    )
