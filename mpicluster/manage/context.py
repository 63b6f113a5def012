"""Notes what a job needs of its driver, and would get under LocalCluster: Dask's configuration and
the module path. node/driver_context.py puts them to use."""

import os
import sys
import sysconfig
import warnings
from collections.abc import Iterator, Mapping, Sequence
from datetime import date, timedelta
from typing import Any

from ..base.notices import logger
from ..store.formats import Context

#: Settings that describe the driver's own connection, or that our security and our start rest on.
_OURS = {
    *("scheduler", "scheduler-address", "client-name", "distributed.client.security-loader"),
    *(f"distributed.comm.{key}" for key in ("default-scheme", "require-encryption")),
    *(f"distributed.comm.tls.{key}" for key in ("ca-file", "client", "scheduler", "worker")),
    *(f"distributed.scheduler.{key}" for key in ("contact-address", "http", "dashboard.tls")),
    *(f"distributed.worker.{key}" for key in ("http", "multiprocessing-method")),
}
_REPLACED = {
    "distributed.scheduler.idle-timeout": "use the keyword idle_timeout",
    "distributed.scheduler.no-workers-timeout": "tasks wait for as long as a job is queued",
}
#: The job script has defaults for these, as they are read before a worker is forked.
_STARTUP = [
    *("PYTHONHASHSEED", "MALLOC_TRIM_THRESHOLD_"),
    *(f"{library}_NUM_THREADS" for library in ("OMP", "MKL", "OPENBLAS", "NUMEXPR")),
]
_UNSET = object()


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return list(map(_plain, value))
    if isinstance(value, os.PathLike | date):
        return str(value)
    if isinstance(value, timedelta):
        return f"{value.total_seconds()}s"
    value = value.tolist() if hasattr(value, "dtype") else value
    if not isinstance(value, str | int | float | list | None):
        raise TypeError(f"it holds a {type(value).__name__}, and only plain values can be passed")
    return value


def _users_own(
    config: Any, *, defaults: Any, stored: Any, prefix: str = ""
) -> Iterator[tuple[str, Any]]:
    """Yield the settings that someone has made: those that are not the very default object, and
    those that are `stored` in a file or a variable, since they may have been set back."""
    import dask.config

    for key, value in config.items():
        name = prefix + str(key).replace("_", "-")
        default = defaults.get(key, _UNSET)
        kept = stored.get(dask.config.canonical_name(str(key), stored), _UNSET)
        if name in _OURS or (value is default and kept is _UNSET):
            continue
        if name in _REPLACED:
            if value:
                logger.warning(f"Dask's {name} is not applied: {_REPLACED[name]}")
        elif isinstance(value, Mapping):
            below = _users_own(
                value, defaults=_section(default), stored=_section(kept), prefix=f"{name}."
            )
            inner = dict(below)
            if inner:
                yield str(key), inner
        else:
            try:
                yield str(key), _plain(value)
            except TypeError as error:
                logger.warning(f"Dask's setting {name} does not reach the job: {error}")


def _section(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def _startup(config: Mapping[str, Any]) -> dict[str, str | None]:
    """Return the variables that are read before a worker is forked. None unsets one.

    As under Dask's Nanny, an exported variable beats the configuration.
    """
    import dask.config

    asked: dict[str, Any] = {}
    for key in ("pre-spawn-environ", "environ"):
        section = dask.config.get(f"distributed.nanny.{key}", None, dict(config)) or {}
        asked |= {name.upper().replace("-", "_"): value for name, value in section.items()}
    exported = {name: value for name, value in os.environ.items() if value}
    if exported.get("OMP_NUM_THREADS") == exported.get("NCPUS"):  # PBS set both, for its own job
        exported.pop("OMP_NUM_THREADS", None)
    asked |= exported
    if not str(asked.get("PYTHONHASHSEED")).isdigit():  # a shuffle needs all workers to hash alike
        asked.pop("PYTHONHASHSEED", None)
    return {
        name: None if asked[name] is None else str(asked[name])
        for name in _STARTUP
        if name in asked
    }


def _module_path() -> tuple[list[str], list[str]]:
    """Return the user's folders before the installed packages, and after them."""
    paths = sysconfig.get_paths()
    own = {paths[name] for name in ("stdlib", "purelib", "platlib", "scripts")}
    entries = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
    turn = entries.index(paths["purelib"]) if paths["purelib"] in entries else len(entries)

    def is_users(entry: str) -> bool:
        is_pythons = entry in own or os.path.dirname(entry) == paths["stdlib"]
        return not is_pythons and os.path.exists(entry)

    return list(filter(is_users, entries[:turn])), list(filter(is_users, entries[turn:]))


def capture(first: Sequence[str] = ()) -> Context:
    """Return this process's context. `first` are folders to import from before all others."""
    import dask.config

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Dask has warned of its old keys already
        stored = dask.config.collect(dask.config.paths)
    defaults = dask.config.merge(*dask.config.defaults)
    config = dict(_users_own(dask.config.config, defaults=defaults, stored=stored))
    before, after = _module_path()
    return Context(
        config=config,
        variables={name: value for name, value in os.environ.items() if name.startswith("DASK_")},
        startup=_startup(config),
        prefix=sys.prefix,
        path_before=[*first, *before],
        path_after=after,
    )
