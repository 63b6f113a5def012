"""Turns a request into a job and its script."""

import os
import re
import shlex
from functools import cache
from typing import TYPE_CHECKING

from .. import batch
from ..base import files
from ..errors import InvalidOption
from ..request import GroupRequest, Request
from ..store.record import Launch

if TYPE_CHECKING:
    import jinja2


def quote(value: object) -> str:
    """One shell word on one line, since some batch systems obey a directive on any line."""
    parts = re.split(r"([\r\n])", str(value))
    escapes = {"\n": r"$'\n'", "\r": r"$'\r'"}
    return "".join(escapes.get(part) or shlex.quote(part) for part in parts if part) or "''"


def job_for(request: Request, group: GroupRequest, rung: int, nodes: int) -> batch.Job:
    resources = group.rung(rung)
    return batch.Job(
        token="",
        folder=None,
        name=request.name,
        account=group.account,
        queue=resources.queue,
        nodes=nodes,
        cpus=resources.cpus_per_task,
        memory=resources.memory,
        gpus=resources.gpus,
        gpu_type=resources.gpu_type,
        walltime=resources.walltime,
        exclusive=group.exclusive,
        extra=group.extra,
        skip=group.skip_directives,
    )


@cache
def _environment() -> "jinja2.Environment":
    import jinja2
    import jinja2.sandbox

    # Sandboxed, because a spec can bring its own template.
    environment = jinja2.sandbox.SandboxedEnvironment(
        loader=jinja2.PackageLoader("mpicluster.templates", ""),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["quote"] = quote
    return environment


def _outer_python(launch: Launch) -> str | None:
    """Where `python` is a command, the interpreter to be preferred for the job's first process."""
    pools = launch.record.request.pools.values()
    is_the_heads_own = all(pool.python != launch.group.python for pool in pools)
    is_command = len(launch.group.python_command()) > 1
    return launch.record.stored.python if is_command and not is_the_heads_own else None


def _checks_parents(launch: Launch) -> bool:
    job = launch.job
    is_unchecked = launch.system.waits_for_any_end and "afterok" in job.parents.values()
    return is_unchecked or bool(job.campaigns_jobs)


def render(launch: Launch, description: str | None = None) -> str:
    """With a description of the cluster, the script makes its own folder when it starts."""
    import jinja2

    system, group = launch.system, launch.group
    job = launch.job._replace(folder=None) if description else launch.job
    own = f"{system.name}.sh.j2"
    values = {
        "system_template": own,
        "job": job,
        "directives": system.directives(job),
        "folder": launch.folder,
        "home": files.home(),
        "user_home": os.path.expanduser("~"),
        "cwd": launch.record.stored.cwd,
        "python": os.path.expanduser(group.python),
        "python_command": group.python_command(),
        "outer_python": _outer_python(launch),
        "startup": launch.record.context.startup,
        "env": group.env,
        "job_extra": group.job_extra,
        "with_workers": launch.pool is not None,
        "checks_parents": _checks_parents(launch),
        "description": description,
    }
    if group.template is None:
        return _environment().get_template(own).render(values)
    try:
        return _environment().from_string(group.template).render(values)
    except Exception as error:  # the user's template can raise anything
        line = f"line {error.lineno}: " if isinstance(error, jinja2.TemplateSyntaxError) else ""
        message = f"template: {line}{type(error).__name__}: {error}"
        raise InvalidOption(message, ("template",)) from None
