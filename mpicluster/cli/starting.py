"""`run` and `start`."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from .. import batch
from ..base import preloads
from ..base.processes import exit_status
from ..base.states import Cause
from ..cluster import MPICluster
from ..jobs import outcome
from ..manage import selection
from ..net import keys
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


def _run_here(cluster: MPICluster, script: list[str]) -> int:
    env = os.environ | keys.client_environment(cluster._record, cluster.scheduler_address)
    for name in ("MPICLUSTER_JOB_START", "MPICLUSTER_WORKER"):  # of a cluster that we run in
        env.pop(name, None)
    with subprocess.Popen([sys.executable, *script], env=env) as process:
        try:
            assert cluster._watcher
            cluster._watcher.is_relaying = False  # the script's own client is told
            status = process.wait()
        except SystemExit as signalled:
            process.terminate()
            assert isinstance(signalled.code, int)
            return signalled.code
    if status:
        cluster._watcher.report_end(is_suspicious=True)
    return exit_status(status)


@click.command("run")
@click.argument("words", nargs=-1, required=True, metavar="[SPEC] SCRIPT.py [-- ARGUMENTS]")
@click.option("--detach", is_flag=True, help="Run the script inside the job, and return at once.")
@click.option(
    "--resubmit", metavar="N", help="With --detach: after a walltime, run it again, up to N times."
)
@cluster_flags
def run_command(words: tuple[str, ...], detach: bool, **flags: Any) -> None:
    """Start a cluster, run a script in which a bare Client() connects to it, and close it."""
    spec = words[0] if words[0].lower().endswith(selection.SPEC_SUFFIXES) else None
    script = list(words[1:] if spec else words)
    if not script or not os.path.isfile(script[0]):
        raise click.UsageError(f"There is no script {script[0]}" if script else "Name a script.")
    script[0] = os.path.abspath(script[0])
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, _exit_on_signal)
    beside = [os.path.dirname(script[0])]  # from which the workers import, as the script does
    imports: set[str] = set()
    with suppress(OSError, SyntaxError, ValueError):  # which is told when it is compiled or run
        imports = preloads.named_in(Path(script[0]).read_bytes())
    cluster = _create(spec, flags, script=script if detach else (), modules=beside, imports=imports)
    if detach:
        click.echo(_submitted(cluster))
        return
    with cluster:
        status = _run_here(cluster, script)
        name = os.path.basename(script[0])
        if status or not cluster._record.order("finish"):
            by = f"the end of {name}"
            cluster._close(dependents=False, by=by, as_told=outcome.of_script(name, status))
    sys.exit(status or int(cluster.info().cause is Cause.TASKS_FAILED))
