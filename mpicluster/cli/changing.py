"""`scale`, `stop` and `clean`."""

from pathlib import Path

import click

from ..base import files
from ..base.states import JobState
from ..base.units import count
from ..cluster import MPICluster
from ..jobs import tracker
from ..jobs.tracker import Observation
from ..manage import after, selection, unreadable, workdirs, workflow
from ..manage.stopping import Stop, caller
from ..store import registry
from .printing import say


@click.command("scale")
@click.argument("words", nargs=-1, metavar="[NAME|WORKDIR] [NODES]")
@click.option("--minimum", type=int, help="Adapt, from this many nodes. [default: 0]")
@click.option("--maximum", type=int, help="Adapt, up to this many nodes.")
@click.option("--idle", help="While adapting, keep idle nodes so long, such as 10m.")
@click.option("--pool", help="The pool to scale.")
def scale_command(
    words: tuple[str, ...],
    minimum: int | None,
    maximum: int | None,
    idle: str | None,
    pool: str | None,
) -> None:
    """Change a cluster's number of nodes, or let it adapt."""
    names = list(words)
    if minimum is None and maximum is None:
        if not names or not names[-1].isdecimal():
            raise click.UsageError("Give a number of nodes, or --maximum.")
        minimum = maximum = int(names.pop())
    if len(names) > 1:
        raise click.UsageError("Name one cluster, and either a number of nodes or --maximum.")
    cluster = MPICluster._on(selection.find(*names), is_driver=False)
    cluster.adapt(minimum or 0, maximum, pool=pool, idle=idle)
    size = count(maximum or 0, "node")
    if minimum != maximum:
        size = f"{minimum or 0} to {size}"
    say(f"{cluster.name}: {size}")
    if cluster.info().nodes > (maximum or 0):
        click.echo(
            "A job stays while it runs tasks, or holds the head or the only copy of results. "
            "`mpicluster status` says why each is kept."
        )


@click.command("stop")
@click.argument("targets", nargs=-1, metavar="[SPEC|NAME|GLOB|WORKDIR]...")
@click.option("--tag", "tags", multiple=True, help="Those with this tag.")
@click.option("--here", is_flag=True, help="The one that this command runs in.")
@click.option("--all", "everything", is_flag=True, help="All your clusters.")
@click.option("--pool", help="Only this pool's jobs, and the tasks that wait for it.")
@click.option("--dependents", is_flag=True, help="First cancel your jobs that wait for them.")
@click.option("--drain", is_flag=True, help="Start no more tasks, and let the running ones finish.")
@click.option("--dry-run", is_flag=True, help="Only say what would be stopped.")
def stop_command(
    targets: tuple[str, ...],
    tags: tuple[str, ...],
    here: bool,
    everything: bool,
    pool: str | None,
    dependents: bool,
    drain: bool,
    dry_run: bool,
) -> None:
    """End clusters, and return once their jobs are gone."""
    if not (targets or tags or here or everything):
        raise click.UsageError(
            "Say what to stop: a spec, a name, a workdir, --tag, --here or --all."
        )
    own = [workflow.current().folder] if here else []
    observations = selection.select([*targets, *own], tags, everything, pool, dry_run)
    act = Stop(caller("`mpicluster stop`"), pool=pool, dry_run=dry_run, drain=drain)
    lost = selection.select_unreadable(targets, tags, everything) if pool is None else []
    has_stopped_lost = _stop_unreadable(act, lost, dependents)
    if not (observations or has_stopped_lost or act.problems):
        say("Nothing matched.")
    workflow.run_stop(act, observations, dependents)
    for job_id in act.dependents_cancelled:
        say(f"{'Would cancel' if dry_run else 'Cancelled'} the dependent job {job_id}")
    for job_id in act.dependents_left:
        say(f"Left job {job_id}, which can still run through another branch")
    for observation in observations:
        if observation.record.id not in act.unfinished:
            _say_stopped(act, observation)
    act.raise_problems()


def _stopped(act: Stop) -> str:
    return "Would stop" if act.dry_run else "Stopped"


def _stop_unreadable(act: Stop, clusters: list[registry.Unreadable], dependents: bool) -> bool:
    """Stop the clusters whose files are gone, and return whether any of them had a job."""
    has_stopped = False
    for cluster in clusters:
        job_ids = act.run_unreadable(cluster, dependents)
        if job_ids and cluster.id not in act.unfinished:
            has_stopped = True
            jobs = ", ".join(f"job {job_id}" for job_id in job_ids)
            say(f"{_stopped(act)} {unreadable.info(cluster).name} ({jobs}). {cluster.problem}")
    return has_stopped


def _say_stopped(act: Stop, observation: Observation) -> None:
    live = [view.launch for view in observation.jobs if view.state is not JobState.ENDED]
    jobs = ", ".join(str(launch) for launch in live if act.concerns(launch))
    what = observation.record.request.name
    if act.pool is not None:
        what = f"pool {act.pool} of {what}"
    say(f"{_stopped(act)} {what} ({jobs or 'no job'}) in {observation.record.workdir}")


@click.command("clean")
@click.option("--dry-run", is_flag=True, help="Only say what would be removed.")
def clean_command(dry_run: bool) -> None:
    """Forget the clusters that have ended, and delete the files that we made for them."""
    observations = tracker.survey(registry.records(ended_too=True), settle=not dry_run)
    ended = [observation.record for observation in observations if not observation.has_jobs]
    waiting = [seen.record for seen in observations if seen.has_jobs]
    ended = [record for record in ended if not after.is_awaited(record, waiting)]
    for record in ended:
        what = f"{record.request.name} in {record.workdir}"
        if dry_run:
            say(f"Would remove {what}")
            continue
        workdirs.remove(record)
        kept = " (the folder stays)" if record.workdir.exists() else ""
        say(f"Removed {what}{kept}")
    if not dry_run:
        _forget_deleted()
    if not ended:
        say("Nothing to clean.")


def _forget_deleted() -> None:
    """Take the clusters off the list that have neither a folder nor a job."""
    running = [cluster.id for cluster in registry.read_all()[1] if unreadable.jobs_of(cluster)]
    for cluster_id, entry in registry.entries(ended_too=True).items():
        folder = Path(entry.folder)
        if folder.exists() or cluster_id in running:
            continue
        # With no sign of the folder's parent, its file system may just not be mounted here.
        if files.names(folder.parent.parent):
            registry.forget(cluster_id)
