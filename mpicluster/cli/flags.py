"""The constructors' keywords as flags."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from .. import batch
from ..request import options

F = TypeVar("F", bound=Callable[..., Any])
_SHORT = {"account": "-A", "queue": "-p"}
_SINGLE = {
    "system": f"One of {', '.join(batch.names())}, {batch.ALLOCATION}. [default: {batch.LOCAL}]",
    "account": "Who pays.",
    "nworkers": "Nodes.",
    "processes": "Dask workers per node, or auto.",
    "name": "The job's name.",
    "workdir": "A folder that the nodes can see.",
    "interface": "The network interface, such as ib0.",
    "python": "The interpreter on the nodes.",
    "launcher": "The command that starts one rank per node.",
    "template": "A Jinja template for the job script.",
    "grace": "End after this long with no driver and no work. [default: 15m]",
    "idle_timeout": "End after this long with no task.",
    "max_retries": "Retries in a row.",
    "head": "Where the scheduler runs: shared, job or here.",
}
#: Repeated, these make a ladder.
_LADDERS = {
    "queue": "The queue or partition.",
    "cpus_per_task": "CPUs per node. [default: a whole node]",
    "memory": "Per node, such as 16G.",
    "walltime": "Such as 01:30:00 or 90m. [default: 1h]",
    "gpus": "Per node.",
    "tasks_max": "Retire a group after so many tasks.",
}
_LISTS = {
    "tags": "A label to select it by.",
    "preload": "A module to import once on each node; '' for none.",
    "after": "A cluster's name, or a job's id, that must end well first.",
    "job_extra": "A shell line to run before the ranks start.",
    "skip_directives": "An option that the site forbids.",
    **{f"{name}_extra": "One more directive." for name in batch.names() if name != batch.LOCAL},
}
_MAPPINGS = {"env": "A variable for the job.", "head_options": "A keyword for the head's own job."}
_SWITCHES = {
    "exclusive": "Take whole nodes.",
    "tls": "Encrypt and authenticate. [default: on]",
    "reuse": "Use the live cluster of this name, if there is one.",
}


def cluster_flags(command: F) -> F:
    flags = []
    for key, text in (_SINGLE | _LADDERS | _LISTS | _MAPPINGS | _SWITCHES).items():
        flag = key.replace("_", "-")
        names = [f"--{flag}/--no-{flag}" if key in _SWITCHES else f"--{flag}"]
        names += [_SHORT[key]] if key in _SHORT else ["--tag"] * (key == "tags")
        settings: dict[str, Any] = {"default": None}
        if key not in _SINGLE and key not in _SWITCHES:
            settings = {"multiple": True, "metavar": "KEY=VALUE" if key in _MAPPINGS else None}
            text += " Repeat it to retry on more." if key in options.LADDERS else ""
        flags.append(click.option(*names, key, help=text, **settings))
    for add in reversed(flags):
        command = add(command)
    return command


def keywords(flags: dict[str, Any]) -> dict[str, Any]:
    given = {key: value for key, value in flags.items() if value not in (None, ())}
    if "system" in given:
        given["system"] = given["system"].lower()
    for key in given.keys() & _MAPPINGS:
        if wrong := [pair for pair in given[key] if "=" not in pair]:
            raise click.UsageError(f"--{key.replace('_', '-')} takes KEY=VALUE, not {wrong[0]!r}")
        given[key] = dict(pair.split("=", 1) for pair in given[key])
    for key in given.keys() & (_LADDERS.keys() - {"queue"}):  # Slurm's "a,b" is either queue
        given[key] = [value for values in given[key] for value in values.split(",")]
    for key in given.keys() & _LADDERS:
        if len(given[key]) == 1:  # a list would ask for retries
            given[key] = given[key][0]
    return given
