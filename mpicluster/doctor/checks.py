"""Judges what the probe found. A check returns None if it has nothing to go on."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ..base.states import StrEnum
from ..base.units import count
from .findings import Findings, Problems, Survey

#: Dask's protocol and our own files differ between versions of these.
_MUST_MATCH = ("Python", "mpicluster", "dask", "distributed")
SLOW_IMPORT = 60.0
WORKDIR_REMEDY = (
    "Choose a folder on a shared file system with --workdir, or move the default with "
    "MPICLUSTER_HOME; /tmp is usually private to each node."
)
PYTHON_REMEDY = (
    "Use one environment, on a shared file system, for the login host and the nodes; name its "
    "interpreter with --python, and load what it needs with --job-extra."
)


class Result(StrEnum):
    OK = "ok"
    WARNING = "warning"
    FAILED = "FAILED"
    SKIPPED = "skipped"


class Check(NamedTuple):
    result: Result
    summary: str
    evidence: Sequence[str] = ()
    remedy: str = ""


def _names(names: Iterable[str]) -> str:
    return ", ".join(sorted(names))


def _nodes(found: Findings) -> dict[str, Survey]:
    return dict(sorted(found.nodes.items()))


def _failed_if(is_essential: bool) -> Result:
    return Result.FAILED if is_essential else Result.WARNING


def workdir(found: Findings, place: str, cwd: str) -> Check | None:
    nodes = _nodes(found)
    if not nodes:
        return None
    problems = {host: node.workdir for host, node in nodes.items() if node.workdir}
    if problems:
        summary = f"{place} {next(iter(problems.values()))} {_names(problems)}"
        home = os.path.expanduser("~")
        lines = []
        if os.path.commonpath([place, home]) == home:
            lines.append(f"it is in your home folder, {home}, which the nodes may lack")
        return Check(Result.FAILED, summary, evidence=lines, remedy=WORKDIR_REMEDY)
    summary = f"{place} can be written from {_names(nodes)}"
    without_cwd = [host for host, node in nodes.items() if not node.sees_cwd]
    if without_cwd:
        summary += f", but the current folder, {cwd}, is not seen from {_names(without_cwd)}"
        remedy = "Start from a shared folder if your tasks need its modules or relative paths."
        return Check(Result.WARNING, summary, remedy=remedy)
    return Check(Result.OK, summary)


def python(found: Findings, own: Mapping[str, str | None]) -> Check | None:
    nodes = _nodes(found)
    imports = found.imports
    if "python" in found.errors:
        return Check(
            Result.FAILED, found.errors["python"].removeprefix("python: "), remedy=PYTHON_REMEDY
        )
    errors = [f"{host}: {own.error}" for host, own in imports.items() if own.error]
    if errors:
        return Check(
            Result.FAILED, "Dask cannot be imported", evidence=sorted(errors), remedy=PYTHON_REMEDY
        )
    if not nodes:
        return None
    differences = [
        (name, version, node.versions.get(name), host)
        for host, node in nodes.items()
        for name, version in own.items()
        if node.versions.get(name) != version
    ]
    if differences:
        is_essential = any(_is_incompatible(*difference[:3]) for difference in differences)
        lines = [
            f"{name} is {ours or 'missing'} here, and {theirs or 'missing'} on {host}"
            for name, ours, theirs, host in differences
        ]
        return Check(
            _failed_if(is_essential), "the versions differ", evidence=lines, remedy=PYTHON_REMEDY
        )
    if not imports:
        return None
    seconds = max(answer.seconds for answer in imports.values())
    summary = f"{next(iter(nodes.values())).python} imports Dask in {seconds:.0f} s"
    lines = ["as here: " + ", ".join(f"{name} {own[name]}" for name in _MUST_MATCH)]
    if seconds > SLOW_IMPORT:
        return Check(
            Result.WARNING, summary, evidence=lines, remedy="Put it on a faster file system."
        )
    return Check(Result.OK, summary, lines)


def _is_incompatible(name: str, ours: str | None, theirs: str | None) -> bool:
    if name == "Python":
        return str(ours).split(".")[:2] != str(theirs).split(".")[:2]
    return name in _MUST_MATCH


def _failure(message: str) -> Check:
    """Show an error of ours, whose last sentence says what to do, in the layout of a check."""
    summary, _, remedy = message.rpartition(". ")
    if not summary:
        return Check(Result.FAILED, message)
    return Check(Result.FAILED, summary, remedy=f"{remedy}.")


def mpi(found: Findings, ranks: int) -> Check | None:
    tried = found.given or found.own
    if "mpi" in found.errors:
        return _failure(found.errors["mpi"])
    if not tried and "launcher" in found.errors:
        return _failure(found.errors["launcher"])
    if not tried or not found.mpi:
        return None
    if not tried.problem:
        summary = f"{found.mpi} made a world of {count(ranks, 'rank')}"
        return Check(Result.OK, summary, [f"launcher: {tried.command}"])
    remedy = (
        "Load the site's MPI with --job-extra, and build mpi4py for it (the mpich wheel hides "
        "it); or name a launcher that fits this MPI with --launcher."
    )
    if found.own and not found.own.problem:
        remedy = f"Leave out --launcher: the default works, `{found.own.command}`."
    summary = f"with {found.mpi}, `{tried.command}` {tried.problem}"
    return Check(Result.FAILED, summary, evidence=tried.lines, remedy=remedy)


def working_interfaces(found: Findings) -> list[str]:
    problems = [node.to_head for node in found.nodes.values() if node.to_head is not None]
    return [
        e.interface for e in found.endpoints if not any(own.get(e.interface) for own in problems)
    ]


def interfaces(found: Findings, wanted: str | None) -> Check | None:
    nodes = _nodes(found)
    if not nodes:
        return None
    lines = [
        f"{host}: " + ", ".join(map(" ".join, node.interfaces.items()))
        for host, node in nodes.items()
    ]
    offered = [endpoint.interface for endpoint in found.endpoints]
    callers = {host: node.to_head for host, node in nodes.items() if node.to_head is not None}
    working = working_interfaces(found)
    common = [n for n in offered if all(n in node.interfaces for node in nodes.values())]
    lacking = [host for host, node in nodes.items() if wanted not in node.interfaces]
    if wanted and lacking:
        remedy = "Leave out --interface" + (f", or use {working[0]}." if working else ".")
        summary = f"there is no interface {wanted!r} on {_names(lacking)}"
        return Check(Result.FAILED, summary, evidence=lines, remedy=remedy)
    if not callers or not offered:
        return None
    chosen = common[0] if common else offered[0]
    if chosen in working:
        return Check(
            Result.OK, f"the scheduler is reached over {chosen} from {_names(callers)}", lines
        )
    lines = [
        f"{host} to {problems[chosen]}"
        for host, problems in callers.items()
        if problems.get(chosen)
    ]
    remedy = "Ask the site to let a job's nodes connect to each other over TCP."
    if working:
        remedy = f"Use --interface {working[0]}, which works."
    return Check(
        Result.FAILED, f"the scheduler is not reached over {chosen}", evidence=lines, remedy=remedy
    )


def _reached(problems: Problems) -> list[str]:
    return [name for name, problem in problems.items() if problem is None]


def client(from_login: Problems | None, head: str) -> Check | None:
    if from_login is None:
        return None
    reached = _reached(from_login)
    if reached:
        return Check(Result.OK, f"this host reaches the scheduler's node over {_names(reached)}")
    return Check(
        _failed_if(head != "here"),
        "this host cannot reach the scheduler's node",
        evidence=[str(problem) for problem in from_login.values()],
        remedy="Run the script in the job with `mpicluster run --detach`, or start your notebook "
        'on a node; or use head="here", if the way back is open.',
    )


def way_back(found: Findings, head: str) -> Check | None:
    nodes = {host: own.to_login for host, own in _nodes(found).items() if own.to_login is not None}
    if not nodes:
        return None
    cut_off = [host for host, problems in nodes.items() if not _reached(problems)]
    if not cut_off:
        return Check(Result.OK, f'this host is reached from {_names(nodes)}, as head="here" needs')
    return Check(
        _failed_if(head == "here"),
        f"this host cannot be reached from {_names(cut_off)}",
        evidence=[str(problem) for problem in nodes[cut_off[0]].values()],
        remedy='Only head="here" needs this; keep the head in a job.',
    )


def submitting(found: Findings, head: str) -> Check | None:
    if found.has_submitted:
        return Check(Result.OK, "a job may submit and cancel jobs, as retries and scaling need")
    if "submitting" not in found.errors:
        return None
    return Check(
        _failed_if(head == "job"),
        "a job may not submit or cancel jobs",
        evidence=found.errors["submitting"].splitlines(),
        remedy='For retries, pools, scale and adapt, use head="here", which runs the head on '
        "this host.",
    )


def accounting(is_accounted: bool) -> Check:
    if is_accounted:
        return Check(Result.OK, "the batch system remembers how the job ended")
    return Check(
        Result.WARNING,
        "the batch system shows no record of the ended job",
        remedy="Nothing to do: causes then come from each job's own exit record and log. Only "
        "one that leaves no trace there, such as a lost node, is told less surely.",
    )
