"""`run` and `start`."""

import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from .. import batch
from ..base import files, preloads
from ..base.notices import logger
from ..base.processes import exit_status
from ..cluster import MPICluster
from ..errors import InvalidRequest
from ..jobs import outcome
from ..manage import detaching, run_end, selection
from ..net import keys
from ..net.needs import Shape
from ..store.record import SCRIPT_COPY
from . import commands_script
from .flags import cluster_flags, keywords


def _create(spec: str | None, flags: dict[str, Any], **how: Any) -> MPICluster:
    given = keywords(flags)
    if spec is not None:
        return MPICluster._from_spec(spec, given, **how)
    return MPICluster._create(given.pop("system", batch.LOCAL), given, **how)


def _submitted(cluster: MPICluster) -> str:
    return f"Submitted {cluster.name} as job {cluster.job_id}; its workdir is {cluster.workdir}"


@click.command("start")
@click.argument("spec", required=False)
@click.option("--dry-run", is_flag=True, help="Print the job script, and submit nothing.")
@click.option("--wait", is_flag=True, help="Return when all workers have joined.")
@cluster_flags
def start_command(spec: str | None, dry_run: bool, wait: bool, **flags: Any) -> None:
    """Submit a cluster, and leave it for MPICluster.load()."""
    cluster = _create(spec, flags, dry_run=dry_run)
    if cluster.submit_time is None:
        click.echo(cluster.job_script, nl=False)
        return
    click.echo(_submitted(cluster))
    if wait:
        cluster.wait()


def _exit_on_signal(number: int, _: object) -> None:
    sys.exit(128 + number)


def _run_here(cluster: MPICluster, command: list[str]) -> int:
    env = os.environ | keys.client_environment(cluster._record, cluster.scheduler_address)
    for name in ("MPICLUSTER_JOB_START", "MPICLUSTER_WORKER"):  # of a cluster that we run in
        env.pop(name, None)
    with subprocess.Popen([sys.executable, *command], env=env) as process:
        try:
            assert cluster._watcher
            cluster._watcher.is_relaying = False  # the script's own client is told
            status = process.wait()
        except KeyboardInterrupt:  # which it has had too
            return 128 + signal.SIGINT
        except SystemExit as signalled:
            process.terminate()
            assert isinstance(signalled.code, int)
            return signalled.code
    cluster._watcher.report_end(is_suspicious=True)
    return exit_status(status)


def _await_handed_over_tasks(cluster: MPICluster) -> None:
    """The exit status is that of the whole run, and they may still fail."""
    assert cluster._watcher
    cluster._watcher.stop()  # as a driver, we would keep the cluster for tasks that cannot run
    if cluster._tracker.look().is_live:
        logger.info("waiting for the last tasks; after Ctrl-C they go on")
    while cluster._tracker.follow().has_jobs:
        time.sleep(0.5)
    if error := cluster.info().error:
        logger.warning(error)


def _run_attached(cluster: MPICluster, script: list[str], source: str | None) -> int:
    name = os.path.basename(script[0])
    cluster._expect_verdict(name)
    try:
        if source:
            files.replace(copy := cluster._record.folder / SCRIPT_COPY, source)
            script = [str(copy)]
        status = _run_here(cluster, script)
    except BaseException as error:
        cluster._close(
            False, by=f"the end of {name}", as_told=outcome.of_error(error, "mpicluster run")
        )
        raise
    as_told = outcome.of_script(name, status)
    has_ended_cluster = cluster._record.is_ended_from_inside()
    if not status and cluster._record.order("finish"):
        _await_handed_over_tasks(cluster)
    else:
        cluster._close(dependents=False, by=f"the end of {name}", as_told=as_told, inside=True)
    if has_ended_cluster:
        run_end.judge_after_end(cluster._record.launches()[0], as_told)
    cause = cluster.info().cause
    return status or int(cause is not None and cause.is_failure)


def _script(words: Sequence[str]) -> list[str]:
    if not words or not os.path.isfile(words[0]):
        missing = (
            f"There is no script {words[0]}" if words else "Name a script, or give --commands."
        )
        raise click.UsageError(missing)
    return [os.path.abspath(words[0]), *words[1:]]


def _refuse_second_run(commands: str) -> None:
    """Each line would run twice at once, and write to the same files."""
    for other in MPICluster.list():
        script = files.read_text(other._record.folder / SCRIPT_COPY) or ""
        if commands_script.is_of(script, commands):
            raise InvalidRequest(
                f"The cluster {other.name} is still working on {commands}. Wait for it, or end it "
                f"with `mpicluster stop {other.job_id}`. Nothing was submitted."
            )


def _task_needs(flags: dict[str, Any]) -> dict[str, Any]:
    """Takes their flags out. The keys are those of `mpi.run`."""
    given = {key: flags.pop(f"task_{key}") for key in ("cores", "memory", "gpus", "timeout")}
    needs = {key: value for key, value in given.items() if value not in (None, ())}
    for key in needs.keys() & {"memory", "timeout"}:
        needs[key] = [value for values in needs[key] for value in values.split(",")]
    if "cores" in needs:
        needs["threads"] = needs.pop("cores")
    try:
        Shape.checked(1, **needs)
    except InvalidRequest as error:
        raise click.UsageError(f"--task-{error}") from None
    return needs


@click.command("run")
@click.argument("words", nargs=-1, metavar="[SPEC] SCRIPT.py [-- ARGUMENTS]")
@click.option("--detach", is_flag=True, help="Run the script inside the job, and return at once.")
@click.option(
    "--resubmit", metavar="N", help="With --detach: after a walltime, run it again, up to N times."
)
@click.option(
    "--dry-run", is_flag=True, help="Check all, print the job script, and submit nothing."
)
@click.option(
    "--commands", metavar="FILE", help="Instead of a script: a shell command on each line."
)
@click.option("--task-cores", type=click.IntRange(1), metavar="N", help="For each command.")
@click.option("--task-memory", multiple=True, help="For each command. Repeat it to retry on more.")
@click.option("--task-gpus", type=float, metavar="N", help="For each command.")
@click.option("--task-timeout", multiple=True, help="For each command. Repeat it to retry on more.")
@cluster_flags
def run_command(
    words: tuple[str, ...], detach: bool, dry_run: bool, commands: str | None, **flags: Any
) -> None:
    """Start a cluster, run a script in which a bare Client() connects to it, and close it."""
    spec = words[0] if words and words[0].lower().endswith(selection.SPEC_SUFFIXES) else None
    rest, needs, source = words[1:] if spec else words, _task_needs(flags), None
    imports: set[str] = set()
    if commands:
        if rest:
            raise click.UsageError(f"Give either --commands or a script, but not {rest[0]} too.")
        if not flags.get("after"):
            _refuse_second_run(commands)
        script = [os.path.abspath(commands)]
        source = commands_script.script(commands, commands_script.read(commands), needs)
    elif needs:
        raise click.UsageError("--task-... goes with --commands. In a script, use mpicluster.task.")
    else:
        script = _script(rest)
        detaching.copy_of(script if dry_run else ())
        with suppress(OSError, SyntaxError, ValueError):  # which is told when it is compiled or run
            imports = preloads.named_in(Path(script[0]).read_bytes())
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, _exit_on_signal)
    cluster = _create(
        spec,
        flags,
        script=script if detach else (),
        source=source,
        default_name=re.sub(r"[^\w.-]+", "_", Path(script[0]).stem, flags=re.ASCII)[:60],
        modules=[os.path.dirname(script[0])],  # from which the workers import, as the script does
        imports=imports,
        shape=Shape.checked(1, **needs) if commands else None,
        dry_run=dry_run,
    )
    if cluster.submit_time is None:
        click.echo(cluster.job_script, nl=False)
    elif detach:
        click.echo(_submitted(cluster))
    else:
        sys.exit(_run_attached(cluster, script, source))
