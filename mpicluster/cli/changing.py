"""`scale`, `stop` and `clean`."""

from pathlib import Path

import click

from ..base import files
from ..base.states import JobState
from ..base.units import count
from ..cluster import MPICluster
from ..jobs import tracker
from ..manage import after, selection, unreadable, workdirs, workflow
from ..manage.stopping import Stop, caller
from ..store import registry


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
    click.echo(f"{cluster.name}: {size if minimum == maximum else f'{minimum or 0} to {size}'}")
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
    verb, has_matched = "Would stop" if dry_run else "Stopped", bool(observations)
    for cluster in selection.select_unreadable(targets, tags, everything) if pool is None else ():
        if (found := act.run_unreadable(cluster, dependents)) and cluster.id not in act.unfinished:
            has_matched, name = True, unreadable.info(cluster).name
            click.echo(f"{verb} {name} (job {', job '.join(found)}). {cluster.problem}")
    if not (has_matched or act.problems):
        click.echo("Nothing matched.")
    workflow.run_stop(act, observations, dependents)
    for job_id in act.dependents_cancelled:
        click.echo(f"{'Would cancel' if dry_run else 'Cancelled'} the dependent job {job_id}")
    for job_id in act.dependents_left:
        click.echo(f"Left job {job_id}, which can still run through another branch")
    for record, views, *_ in observations:
        if record.id not in act.unfinished:
            jobs = [
                v.launch for v in views if v.state is not JobState.ENDED and act.concerns(v.launch)
            ]
            what = record.request.name if pool is None else f"pool {pool} of {record.request.name}"
            ids = ", ".join(map(str, jobs)) or "no job"
            click.echo(f"{verb} {what} ({ids}) in {record.workdir}")
    act.raise_problems()


@click.command("clean")
@click.option("--dry-run", is_flag=True, help="Only say what would be removed.")
def clean_command(dry_run: bool) -> None:
    """Forget the clusters that have ended, and delete the files that we made for them."""
    observations = tracker.survey(registry.records(ended_too=True), settle=not dry_run)
    ended = [observation.record for observation in observations if not observation.has_jobs]
    waiting = [seen.record for seen in observations if seen.has_jobs]
    ended = [record for record in ended if not after.is_awaited(record, waiting)]
    for record in ended:
        if not dry_run:
            workdirs.remove(record)
        kept = " (the folder stays)" if not dry_run and record.workdir.exists() else ""
        verb = "Would remove" if dry_run else "Removed"
        click.echo(f"{verb} {record.request.name} in {record.workdir}{kept}")
    running = [cluster.id for cluster in registry.read_all()[1] if unreadable.jobs_of(cluster)]
    for cluster_id, entry in registry.entries(ended_too=True).items():
        folder = Path(entry.folder)
        # With no sign of the folder's parent, its file system may just not be mounted here.
        if not (dry_run or folder.exists() or cluster_id in running) and files.names(
            folder.parent.parent
        ):
            registry.forget(cluster_id)
    if not ended:
        click.echo("Nothing to clean.")
